"""The public files of GPU measurements, as deployments and loads that pdrun can predict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from engines.adapter import EngineSettings, Serving
from engines.memory import memory_budget
from engines.model import Model, Speculative
from engines.problems import BadInput, Problem
from engines.shape import Shape
from engines.sim.spec import as_launched
from engines.stack import Timing
from engines.topology import Role, Topology, parse_name
from sweeps.calibration.presets import engine_preset, hardware_preset, has_preset, model_preset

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
DOUBTFUL = "outlier|older_engine|users_mismatch|tight_memory|prompts_cached"

# InferenceX's protocol and flags, which its rows of AIConfigurator's file do not record.
REQUESTS_PER_USER, INFERENCEX_LENGTHS = 10, (0.8, 1.0)
STREAM_INTERVAL, BALANCE_STEPS = 30, 60
OTHER_LENGTHS = (0.9, 1.1)
"""An assumption, for the file's other rows."""
CONTEXT_MARGIN = 256
RAISED_FRACTION = 0.95
"""Whoever ran a model that hardly fits will have raised the memory fraction."""


@dataclass(frozen=True)
class GpuRun:
    """Users that all start at once, with lengths that are uniform between two bounds, and what they saw."""

    row: str
    serving: Serving
    timing: Timing
    """Of the workers that decode."""
    isl: tuple[int, int]
    osl: tuple[int, int]
    concurrency: int
    requests: int
    ttft_ms: float
    tpot_ms: float
    tok_s_per_gpu: float = math.nan
    medians: bool = False
    """Otherwise its times are means."""
    flags_known: bool = False
    work: str = ""
    """Runs of one work differ in their layout and load alone."""
    date: str = ""

    @property
    def engine(self) -> str:
        return self.serving.engine.name

    @property
    def kind(self) -> str:
        serving = self.serving
        return "disaggregated" if serving.topology.disaggregated else "moe" if serving.model.shape.experts else "dense"

    @property
    def group(self) -> tuple[str, str]:
        """What a validation leaves out together: all engines, layouts, formats, lengths and loads of it."""
        return self.serving.model.name or "", self.serving.hardware.name


@dataclass(frozen=True)
class TimedSteps:
    """One batch's prefill, and its mean decode step."""

    serving: Serving
    batch: int
    isl: int
    osl: int
    prefill_ms: float
    decode_ms: float


def read_runs(path: Path) -> list[GpuRun]:
    """AIConfigurator's rows that have no flag, but for DeepSeek's: those mix in speculation, and do not say where."""
    columns = ["source_row", "model", "system", "backend", "mode", "precision", "isl", "osl", "concurrency", "flags"]
    columns += ["tp", "dp", "moe_tp", "ep", "prefill_workers", "decode_workers", "ttft_ms", "tpot_ms"]
    table = _read(path, columns)
    table = table[table["flags"].isna() & ~table.model.str.contains("DeepSeek-")]
    return [_sampled_run(path, row) for row in _rows(table)]


def read_decisions(path: Path) -> list[GpuRun]:
    """The closed loops of a file whose columns are in pdrun's words, less the doubtful ones."""
    columns = ["id", "work", "model", "quantization", "kv_dtype", "hardware", "engine", "topology", "concurrency"]
    columns += ["isl_min", "isl_max", "osl_min", "osl_max", "requests", "ttft_ms_p50", "tpot_ms_p50", "flags"]
    table = _read(path, columns)
    table = table[table.concurrency.notna() & ~table["flags"].astype(str).str.contains(DOUBTFUL)]
    return [_described_run(path, row) for row in _rows(table)]


def read_steps(path: Path) -> list[TimedSteps]:
    """The median of each setting's repeats."""
    settings = ["model", "hardware", "tensor_parallel", "batch_size", "prompt_size", "token_size"]
    table = _read(path, [*settings, "prompt_time", "token_time"])
    table = table[table.hardware.isin(STEP_HARDWARE) & table.model.isin(STEP_MODELS)]
    medians = table.groupby(settings)[["prompt_time", "token_time"]].median().reset_index()
    steps = []
    for name, gpu, tp, *rest in medians.itertuples(index=False):
        model, topology = Model(name, shape=STEP_MODELS[name]), Topology(agg=Role(1, tp, eager=True))
        serving = Serving(model, hardware_preset(STEP_HARDWARE[gpu]), topology, EngineSettings("vllm"), "")
        steps.append(TimedSteps(serving, *rest))
    return steps


def _read(path: Path, columns: list[str]) -> pd.DataFrame:
    fix = "give the file as docs/cost-model.md describes it."
    try:
        table = pd.read_csv(path, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise BadInput(Problem(str(path), f"cannot be read: {error}", fix)) from None
    if missing := [column for column in columns if column not in table]:
        raise BadInput(Problem(str(path), f"it lacks the columns {', '.join(missing)}.", fix))
    return table


def _rows(table: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Without their empty cells."""
    return ({name: cell for name, cell in row.items() if pd.notna(cell)} for row in table.to_dict("records"))


def _sampled_run(path: Path, row: dict[str, Any]) -> GpuRun:
    name = next((preset for part, preset in MODELS.items() if part in row["model"]), row["model"])
    gpu, engine, users = row["system"].removesuffix("_sxm"), row["backend"], int(row["concurrency"])
    _check_presets(f"{path}, source_row {row['source_row']}", name, gpu)
    lengths = int(row["isl"]), int(row["osl"])
    of_inferencex = set(lengths) <= {1024, 8192} and (name not in ("llama8b", "qwen32b", "qwen235b"))
    shortest, longest = INFERENCEX_LENGTHS if of_inferencex else OTHER_LENGTHS
    isl, osl = ((int(length * shortest), int(length * longest)) for length in lengths)
    weights = "mxfp4" if name == "gpt_oss_120b" else FORMATS.get(row.get("precision", ""), "bf16")
    model = model_preset(name, weights, "fp8" if weights in ("fp8", "nvfp4", "mxfp4") else "auto")
    roles = {"agg": ""} if row["mode"] == "agg" else {"prefill": "prefill_", "decode": "decode_"}
    topology = Topology(None, **{role: _role(row, prefix) for role, prefix in roles.items()})
    timing = Timing(balance_steps=BALANCE_STEPS if engine == "trtllm" else 0)
    if of_inferencex and engine == "sglang":
        timing = Timing(stream_interval=STREAM_INTERVAL)
    serving = _serving(model, gpu, topology, EngineSettings(engine), isl[1] + osl[1])
    figures = (row["ttft_ms"], row["tpot_ms"])
    return GpuRun(str(row["source_row"]), serving, timing, isl, osl, users, REQUESTS_PER_USER * users, *figures)


def _role(row: dict[str, Any], prefix: str) -> Role:
    workers, tp, dp, moe_tp, ep = (int(row.get(prefix + key, 1)) for key in ("workers", "tp", "dp", "moe_tp", "ep"))
    if tp == dp > 1:  # SGLang's and TensorRT-LLM's TP size counts the DP ranks
        return Role(workers, dp=dp, ep=min(ep, dp))
    # Some rows give the worker's size only in the experts' columns.
    return Role(workers, max(tp, moe_tp * ep // dp), dp=dp, ep=ep)


def _described_run(path: Path, row: dict[str, Any]) -> GpuRun:
    _check_presets(f"{path}, id {row['id']}", row["model"], row["hardware"])
    model = model_preset(row["model"], row["quantization"], row["kv_dtype"])
    model.speculative = Speculative(row.get("speculative"))
    roles = {}
    for name, sizes in (parse_name(row["topology"]) or {}).items():
        limits = (row.get(f"{name}_{column}") for column in ("max_seqs", "batch_tokens", "kv_tokens"))
        seqs, tokens, kv_tokens = (limit and int(limit) for limit in limits)
        role = Role(max_num_seqs=seqs, max_num_batched_tokens=tokens, kv_tokens=kv_tokens)
        fraction = "static_memory_fraction" if row["engine"] == "sglang" else "gpu_memory_utilization"
        given: dict[str, Any] = {**sizes, fraction: row.get(f"{name}_memory_fraction")}
        roles[name] = replace(role, **given)
    isl, osl = ((int(row[f"{name}_min"]), int(row[f"{name}_max"])) for name in ("isl", "osl"))
    if mean := int(row.get("osl_mean", 0)):  # outputs ended by themselves, and only their mean is known
        osl = max(1, 2 * mean - osl[1]), min(osl[1], 2 * mean - 1)
    settings = EngineSettings(row["engine"], routing=row.get("routing", "least_loaded"))
    recv, stream = (int(row.get(f"{name}_interval", 1)) for name in ("recv", "stream"))
    return GpuRun(
        *(row["id"], _serving(model, row["hardware"], Topology(None, **roles), settings, isl[1] + osl[1])),
        Timing(recv, stream, balance_steps=BALANCE_STEPS if row["engine"] == "trtllm" else 0),
        isl=isl,
        osl=osl,
        concurrency=int(row["concurrency"]),
        requests=int(row["requests"]),
        ttft_ms=row["ttft_ms_p50"],
        tpot_ms=row["tpot_ms_p50"],
        tok_s_per_gpu=row.get("output_tok_s_per_gpu", math.nan),
        medians=True,
        flags_known="no_settings" not in row.get("flags", ""),
        work=row["work"],
        date=row.get("date", ""),
    )


def _check_presets(where: str, model: str, gpu: str) -> None:
    for group, name in (("model", model), ("hardware", gpu)):
        if not has_preset(group, name):
            raise BadInput(Problem(where, f"there is no preset for {name}.", "add one, or fill in the row's flags."))


def _serving(model: Model, gpu: str, topology: Topology, settings: EngineSettings, longest: int) -> Serving:
    model.max_len, hardware = longest + CONTEXT_MARGIN, hardware_preset(gpu)
    serving = Serving(model, hardware, topology, engine_preset(settings.name), "")
    for name, role in as_launched(serving).topology.roles.items():
        if memory_budget(model, hardware, role).kv_tokens < model.max_len * (1 if role.max_num_seqs else 8):
            raised = topology.roles[name]
            raised.gpu_memory_utilization, raised.static_memory_fraction = RAISED_FRACTION, None
    return replace(as_launched(serving), engine=settings)
