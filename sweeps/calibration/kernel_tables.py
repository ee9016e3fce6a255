"""Reduces AIConfigurator's tables of kernel times to an efficiency curve for each GPU, operator and format."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from engines.hardware import Hardware
from engines.model import WEIGHT_BYTES
from engines.problems import BadInput, Problem
from engines.sim.cost.kernels import Curve, experts_used, peak_tflops, ramp_s
from sweeps.calibration.presets import hardware_preset

CREDIT = (
    "Reduced from the operator tables of ai-dynamo/aiconfigurator at 095f58a, "
    "by NVIDIA Corporation & Affiliates, Apache-2.0."
)
GPUS = ("a100_sxm", "l40s", "h100_sxm", "h200_sxm", "b200_sxm", "b300_sxm", "gb200", "gb300")
FORMATS = {
    "bfloat16": "bf16",
    "fp8": "fp8",
    "fp8_block": "fp8_block",
    "nvfp4": "nvfp4",
    "int4_wo": "int4",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
}
TABLE_SKEW = 1.4
"""The routing skew that matches the tables' power law."""
MOST_SHAPES = 2000
START = Curve(fixed_s=10e-6, compute=0.6, read=0.75, passes=4)
MOST = Curve(fixed_s=1, compute=2, read=1, passes=100)
"""Attention's shares are of the 16-bit rate, though it may multiply in 8 bits."""
PULL = 0.3
"""Towards START, for a term on which an operator's times hardly depend."""

Work = Iterator[tuple[str, pd.DataFrame]]
"""For each format, a row for each shape: its seconds, and the least for its arithmetic, its reads and one pass."""


def reduce_tables(folder: Path) -> tuple[dict[str, dict[str, Curve]], pd.DataFrame]:
    """The curves by GPU and by "operator format", and how well each fits."""
    curves: dict[str, dict[str, Curve]] = {}
    errors = []
    for gpu in GPUS:
        hardware = hardware_preset(gpu.removesuffix("_sxm"))
        for operator in (_matmul, _experts, _attention, _latent_attention, _all_reduce):
            for name, work in operator(folder / gpu, hardware):
                curve, error = _fit(work.sample(min(len(work), MOST_SHAPES), random_state=0))
                curves.setdefault(hardware.name, {})[name] = curve
                errors.append({"gpu": hardware.name, "curve": name, "shapes": len(work), "error": error})
    if not errors:
        fix = "give the folder systems/data of AIConfigurator, as docs/cost-model.md describes."
        raise BadInput(Problem(str(folder), "it has no operator tables.", fix))
    return curves, pd.DataFrame(errors)


def _fit(work: pd.DataFrame) -> tuple[Curve, float]:
    possible = work.reindex(columns=_TERMS, fill_value=0).query("seconds > compute_s / 2 and seconds > read_s")
    seconds, rounds, compute_s, read_s, pass_s = possible.to_numpy(float).T

    def misses(logs: np.ndarray) -> np.ndarray:
        curve = Curve(*np.exp(logs) * START)
        kernel_s = rounds * curve.fixed_s + np.hypot(compute_s / curve.compute, read_s / curve.read)
        return np.append(np.log((kernel_s + pass_s * curve.passes) / seconds), PULL * logs)

    ceiling = np.log(np.divide(MOST, START))
    best = least_squares(misses, np.zeros(len(START)), bounds=(-np.inf, ceiling), loss="soft_l1", f_scale=0.1)
    curve = Curve(*(float(f"{value:.3g}") for value in np.exp(best.x) * START))
    return curve, float(np.abs(np.expm1(best.fun[: len(seconds)])).mean())


_TERMS = ("seconds", "rounds", "compute_s", "read_s", "pass_s")


def _fastest(folder: Path, table: str, dtype: str, sizes: list[str], where: str) -> Work:
    """A tuned deployment runs good kernels, and the very fastest table may be wrong: each shape's lower quartile."""
    files = sorted(folder.glob(f"*/*/*/{table}_perf.parquet"))
    if parts := [pd.read_parquet(file).query(f"latency > 0 and {where}").assign(file=str(file)) for file in files]:
        rows = pd.concat(parts)
        for weights, own in rows.groupby(rows[dtype].map(FORMATS)):
            by_version = own.groupby([*sizes, "file"]).latency.min()
            best = by_version.groupby(sizes).quantile(0.25, "lower").reset_index().astype(float)
            yield str(weights), best.assign(seconds=best.latency / 1000, rounds=1)


def _rates(hardware: Hardware, weights: str = "bf16") -> tuple[float, float]:
    return peak_tflops(hardware, weights) * 1e12, (hardware.memory_gb_s or 0) * 1e9


def _bytes(weights: str) -> float:
    return WEIGHT_BYTES[weights.removesuffix("_block")]


def _matmul(folder: Path, hardware: Hardware) -> Work:
    usual = "2048 <= n <= 32768 and 1024 <= k <= 16384 and m <= 16384"
    for weights, t in _fastest(folder, "gemm", "gemm_dtype", ["m", "n", "k"], usual):
        flops, memory = _rates(hardware, weights)
        times = {"compute_s": 2 * t.m * t.n * t.k / flops, "read_s": t.n * t.k * _bytes(weights) / memory}
        yield f"matmul {weights}", t.assign(**times, pass_s=t.m * (t.n + t.k) * 2 / memory)


def _experts(folder: Path, hardware: Hardware) -> Work:
    sizes = ["num_tokens", "hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size"]
    usual = "num_experts >= 128 and hidden_size >= 2880 and topk <= 10 and num_tokens <= 16384 and moe_tp_size <= 8"
    # With EP the tables time the busiest rank of a made-up routing.
    where = f"{usual} and moe_ep_size == 1 and distribution == 'power_law_1.01'"
    for weights, t in _fastest(folder, "moe", "moe_dtype", sizes, where):
        flops, memory = _rates(hardware, weights)
        params, copies = 3 * t.hidden_size * t.inter_size / t.moe_tp_size, t.num_tokens * t.topk
        used = t.num_experts * experts_used(copies / t.num_experts, TABLE_SKEW)
        times = {"compute_s": 2 * copies * params / flops, "read_s": used * params * _bytes(weights) / memory}
        yield f"experts {weights}", t.assign(**times, pass_s=copies * t.hidden_size * 2 / memory)


def _attention(folder: Path, hardware: Hardware) -> Work:
    flops, memory = _rates(hardware)
    sizes = ["batch_size", "isl", "step", "num_heads", "num_key_value_heads", "head_dim"]
    usual = "head_dim == 128 and 4 <= num_heads <= 64 and num_key_value_heads * 4 <= num_heads"
    for table, name in (("context_attention", "prompt"), ("generation_attention", "decode")):
        parts = _fastest(folder, table, "kv_cache_dtype", [*sizes, "window_size"], f"{usual} and isl + step >= 512")
        for kv, t in ((kv, t[t.window_size == 0]) for kv, t in parts):
            pairs, width = t.batch_size * t.isl * (t.step + (t.isl + 1) / 2), t.num_heads * t.head_dim
            read_s = t.batch_size * t.step * 2 * t.num_key_value_heads * t.head_dim * _bytes(kv) / memory
            pass_s = t.batch_size * t.isl * width * 2 / memory
            yield f"{name} {kv}", _bound(t.assign(compute_s=4 * pairs * width / flops, read_s=read_s, pass_s=pass_s))


def _latent_attention(folder: Path, hardware: Hardware) -> Work:
    """The tables are of DeepSeek's heads: 192 and 128 wide over a prompt, and 576 and 512 over the cache."""
    flops, memory = _rates(hardware)
    sizes, usual = ["batch_size", "isl", "step", "num_heads"], "num_heads >= 8 and isl + step >= 512"
    for table, name, width in (("context_mla", "latent_prompt", 320), ("generation_mla", "latent_decode", 1088)):
        for kv, t in _fastest(folder, table, "kv_cache_dtype", sizes, usual):
            pairs = t.batch_size * t.isl * (t.step + (t.isl + 1) / 2)
            times = {"compute_s": 2 * pairs * t.num_heads * width / flops}
            times["read_s"] = t.batch_size * t.step * 576 * _bytes(kv) / memory
            times["pass_s"] = t.batch_size * t.isl * t.num_heads * 128 * 2 / memory
            yield f"{name} {kv}", _bound(t.assign(**times))


def _bound(work: pd.DataFrame) -> pd.DataFrame:
    """A decode's curve is of the shapes that reading limits. For the others, the cost model takes the prompt's."""
    return work[work.compute_s < work.read_s / 2].assign(compute_s=0) if work.read_s.any() else work


def _all_reduce(folder: Path, hardware: Hardware) -> Work:
    """read is the share of the link's rate, which messages of a middling size fall short of."""
    sizes, usual = ["num_gpus", "message_size"], "4096 <= message_size <= 2 ** 28"
    for _, t in _fastest(folder, "custom_allreduce", "allreduce_dtype", sizes, usual):
        read_s = t.message_size * 2 * 2 * (t.num_gpus - 1) / t.num_gpus / ((hardware.link_gb_s or 0) * 1e9)
        yield "all_reduce bf16", t.assign(rounds=np.log2(t.num_gpus), read_s=read_s, pass_s=ramp_s(read_s))


def main() -> None:
    parser = argparse.ArgumentParser("python -m sweeps.calibration.kernel_tables", description=__doc__)
    parser.add_argument("tables", type=Path, help="the folder systems/data of AIConfigurator")
    parser.add_argument("--out", type=Path, help="for the curves; pdrun reads engines/sim/cost/kernels.json")
    options = parser.parse_args()
    try:
        curves, errors = reduce_tables(options.tables)
    except BadInput as error:
        parser.exit(2, f"Error: {error}\n")
    table = errors.pivot(index="curve", columns="gpu", values="error") * 100
    print(f"Mean error of each curve over its shapes, %\n{table.round().to_string(na_rep='')}")
    if options.out:
        text = json.dumps({"credit": CREDIT, "fields": Curve._fields, "curves": curves}, indent=2)
        options.out.write_text(re.sub(r"\[[^]]*]", lambda row: json.dumps(json.loads(row[0])), text) + "\n", "utf-8")


if __name__ == "__main__":
    main()
