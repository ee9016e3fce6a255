"""The two public files of GPU measurements, as deployments and loads that pdrun can predict."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

import conf
from engines.hardware import Hardware
from engines.memory import memory_budget
from engines.model import Model, Shape
from engines.problems import BadInput, Problem
from engines.topology import Role, Topology

MODELS = {
    "Llama-3.1-8B": "llama8b",
    "Llama-3.1-70B": "llama70b",
    "Qwen3-32B": "qwen32b",
    "Qwen3-235B": "qwen235b",
    "Qwen3.5-397B": "qwen397b",
    "DeepSeek-": "deepseek_r1",
    "Kimi-K2.5": "kimi_k25",
    "MiniMax-M2.5": "minimax_m25",
    "GLM-5": "glm5",
    "gpt-oss-120b": "gpt_oss_120b",
}
FORMATS = {"fp8": "fp8", "fp4": "nvfp4", "int4": "int4"}
STEP_MODELS = {
    "llama2-70b": Shape("llama", 80, 8192, 64, 8, 128, 28672, 32000, 16384),
    "bloom-176b": Shape("bloom", 70, 14336, 112, 112, 128, 57344, 250880, 16384, tied_embeddings=True, gated_mlp=False),
}
STEP_HARDWARE = {"a100-80gb": "a100", "h100-80gb": "h100"}
"""The file's third kind, h100-80gb-pcap, is derived and not measured."""

# The file does not record how its load was made. This is what the common benchmark clients do.
REQUESTS_PER_USER = 10
LENGTH_SPREAD = 0.1
CONTEXT_MARGIN = 256
TIGHT = 0.9
"""Whoever ran weights that fill more than this share of the default memory fraction will have raised it."""


@dataclass(frozen=True)
class GpuRun:
    """Users that all start at once, and the mean times that they saw."""

    row: int
    engine: str
    model: Model
    hardware: Hardware
    topology: Topology
    isl: int
    osl: int
    concurrency: int
    ttft_ms: float
    tpot_ms: float

    @property
    def kind(self) -> str:
        return "disaggregated" if self.topology.disaggregated else "moe" if self.model.shape.experts else "dense"

    @property
    def group(self) -> tuple[str, str, str, int]:
        """What a validation leaves out together: all formats, versions, lengths and loads of it."""
        role = self.topology.decode if self.topology.disaggregated else self.topology.agg
        return self.model.name or "", self.hardware.name, self.engine, role.tp


@dataclass(frozen=True)
class TimedSteps:
    """One batch's prefill, and its mean decode step."""

    model: Model
    hardware: Hardware
    role: Role
    batch: int
    isl: int
    osl: int
    prefill_ms: float
    decode_ms: float


def read_runs(path: Path) -> list[GpuRun]:
    """Every row that has no flag."""
    columns = ["source_row", "model", "system", "backend", "mode", "precision", "isl", "osl", "concurrency", "flags"]
    table = _read(
        path, [*columns, "tp", "dp", "moe_tp", "ep", "prefill_workers", "decode_workers", "ttft_ms", "tpot_ms"]
    )
    return [_run(path, row) for row in table[table["flags"].isna()].astype(object).fillna(0).to_dict("records")]


def read_steps(path: Path) -> list[TimedSteps]:
    """The median of each setting's repeats."""
    settings = ["model", "hardware", "tensor_parallel", "batch_size", "prompt_size", "token_size"]
    table = _read(path, [*settings, "prompt_time", "token_time"])
    table = table[table.hardware.isin(STEP_HARDWARE) & table.model.isin(STEP_MODELS)]
    medians = table.groupby(settings)[["prompt_time", "token_time"]].median().reset_index()
    return [
        TimedSteps(Model(name, shape=STEP_MODELS[name]), _hardware(STEP_HARDWARE[gpu]), Role(1, tp, eager=True), *rest)
        for name, gpu, tp, *rest in medians.itertuples(index=False)
    ]


def _read(path: Path, columns: list[str]) -> pd.DataFrame:
    fix = "give the file as docs/cost-model.md describes it."
    try:
        table = pd.read_csv(path, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise BadInput(Problem(str(path), f"cannot be read: {error}", fix)) from None
    if missing := [column for column in columns if column not in table]:
        raise BadInput(Problem(str(path), f"it lacks the columns {', '.join(missing)}.", fix))
    return table


def _run(path: Path, row: dict[str, Any]) -> GpuRun:
    name = next((preset for part, preset in MODELS.items() if part in row["model"]), None)
    gpu = row["system"].removesuffix("_sxm")
    if name is None or not _preset_file("hardware", gpu).is_file():
        cause = f"there is no preset for {gpu if name else row['model']}."
        raise BadInput(
            Problem(f"{path}, source_row {row['source_row']}", cause, "add a preset, or fill in the row's flags.")
        )
    hardware = _hardware(gpu)
    isl, osl, preset = int(row["isl"]), int(row["osl"]), _preset("model", name)
    weights = FORMATS.get(row["precision"], "bf16")
    if weights == "nvfp4" and "mxfp4" in preset["checkpoints"]:  # the file has one word for both
        weights = "mxfp4"
    model = Model(
        name,
        checkpoint_format=weights,
        quantization=weights,
        kv_dtype="fp8" if weights in ("fp8", "nvfp4", "mxfp4") else "auto",
        max_len=round((isl + osl) * (1 + LENGTH_SPREAD)) + CONTEXT_MARGIN,
        shape=Shape(**preset["shape"]),
    )
    if row["mode"] == "agg":
        topology = Topology(agg=_role(row, ""))
    else:
        topology = Topology(prefill=_role(row, "prefill_"), decode=_role(row, "decode_"))
    for role in topology.roles.values():
        budget = memory_budget(model, hardware, role)
        if budget.weights > TIGHT * budget.allowed:
            role.gpu_memory_utilization = 0.95
    load = (isl, osl, int(row["concurrency"]), row["ttft_ms"], row["tpot_ms"])
    return GpuRun(int(row["source_row"]), row["backend"], model, hardware, topology, *load)


def _role(row: dict[str, Any], prefix: str) -> Role:
    workers, tp, dp, moe_tp, ep = (int(row.get(prefix + key) or 1) for key in ("workers", "tp", "dp", "moe_tp", "ep"))
    role = Role(workers, tp, dp=dp, ep=ep)
    # Some rows give the worker's size only in the experts' columns.
    return replace(role, tp=max(tp, moe_tp * ep // dp))


def _preset_file(group: str, name: str) -> Path:
    return Path(conf.__file__).with_name(group) / f"{name}.yaml"


@cache
def _preset(group: str, name: str) -> dict[str, Any]:
    return dict(yaml.safe_load(_preset_file(group, name).read_text(encoding="utf-8")))


def _hardware(name: str) -> Hardware:
    return Hardware(**_preset("hardware", name))
