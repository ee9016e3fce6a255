"""The virtual-time simulator beside Dynamo's offline replay, given the same step costs, limits and requests.

Usage: python benchmarks/offline_replay.py TRACE...     (after tests/rigs/install/dynamo; any format that pdrun reads)
"""

import itertools
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from tables import row, table, verdict

from engines.sim.scheduler import Limits
from engines.sim.spec import WorkerSpec
from sweeps.prediction.cluster import ClusterSpec
from sweeps.prediction.point import predict_point
from sweeps.settings import Level, Load, Workload
from sweeps.traffic.material import Material, load_material

DYNAMO_PYTHON = Path(__file__).parents[1] / ".venv-dynamo/bin/python"
TOLERANCE = 0.1
REQUESTS, BLOCK, SEQS, BATCH_TOKENS, MAX_PROMPT = 2000, 64, 256, 8192, 32_768
PREFILL_MS, PREFILL_MS_PER_TOKEN, DECODE_MS, DECODE_MS_PER_KV_TOKEN = 5.0, 0.03, 6.0, 4e-5
KV_BYTES, LINK_GB_S = 131_072, 100.0

CASES = [
    # Workers; how busy the prompts keep those that read them; blocks of KV for each worker.
    ({"agg": 2}, 0.2, 16_384),
    ({"agg": 2}, 0.6, 16_384),
    ({"prefill": 2, "decode": 2}, 0.2, 16_384),
    ({"prefill": 2, "decode": 2}, 0.7, 16_384),
    ({"agg": 2}, 0.5, 700),
    ({"prefill": 2, "decode": 2}, 0.5, 700),
]

REPLAY = """
import json, sys
from dynamo._core import run_mocker_trace_replay
from dynamo.mocker.config import normalize_mocker_config
trace, options, engines = json.load(sys.stdin)
options |= {name: normalize_mocker_config({"engine": engine}) for name, engine in engines.items()}
requests = run_mocker_trace_replay([trace], capture_per_request=True, **options).per_request
print(json.dumps([{"ttft_ms": each["ttft_ms"], "tpot_ms": each["itl_ms"]} for each in requests]))
"""


@dataclass(frozen=True)
class LinearCosts:
    """What the mocker does with two tables: a step takes its prompts' time plus a decode step's, or only its role's."""

    role: str
    transfer_s = first_transfer_s = handover_steps = 0.0
    kv_bytes_per_token = KV_BYTES

    def batch_s(self, sequences, tokens, context, pairs):
        prefill_ms = PREFILL_MS + (tokens - sequences) * PREFILL_MS_PER_TOKEN if tokens > sequences else 0
        decode_ms = DECODE_MS + context * DECODE_MS_PER_KV_TOKEN
        return {"prefill": prefill_ms, "decode": decode_ms, "agg": prefill_ms + decode_ms}[self.role] / 1000

    def decode_line(self, sequences):
        return DECODE_MS / 1000, DECODE_MS_PER_KV_TOKEN / 1000

    def request_s(self, tokens, step_s):
        return 0.0

    def wire_s(self, tokens):
        return tokens * KV_BYTES / LINK_GB_S / 1e9


def ours(material: Material, workers: dict[str, int], speed: float, blocks: int) -> pd.DataFrame:
    limits = Limits(blocks, BLOCK, SEQS, BATCH_TOKENS)
    specs = {role: WorkerSpec("", 2**20, 1, 1, 1, True, limits, LinearCosts(role)) for role in workers}
    load = Load([1], warmup_per_user=0, timeout_s=1e9, idle_timeout_s=1e9)
    return predict_point(ClusterSpec(specs, workers, 0, "round_robin"), material, load, Level(speed=speed)).measured


def theirs(folder: Path, workers: dict[str, int], speed: float, blocks: int) -> pd.DataFrame:
    engine = {"num_gpu_blocks": blocks, "block_size": BLOCK, "max_num_seqs": SEQS}
    engine["max_num_batched_tokens"] = BATCH_TOKENS
    engine["timing_model"] = {"type": "external", "provider": "dynamo_profile", "config": {"path": f"{folder}/p.npz"}}
    options = {"arrival_speedup_ratio": speed, "trace_block_size": 512}
    if "agg" in workers:
        options["num_workers"], engines = workers["agg"], {"extra_engine_args": engine | {"worker_type": "aggregated"}}
    else:
        options |= {f"num_{role}_workers": count for role, count in workers.items()}
        engine |= {"kv_transfer_bytes_per_token": KV_BYTES, "kv_transfer_bandwidth": LINK_GB_S}
        engine["kv_transfer_timing_mode"] = "destination_missing"
        engines = {f"{role}_engine_args": engine | {"worker_type": role} for role in workers}
    job = json.dumps([f"{folder}/trace.jsonl", options, engines])
    argv, env = [DYNAMO_PYTHON, "-c", REPLAY], {"DYN_LOG": "error", "DO_NOT_TRACK": "1"}
    reply = subprocess.run(argv, env=env, input=job, stdout=subprocess.PIPE, text=True, check=True)
    return pd.DataFrame(json.loads(reply.stdout.splitlines()[-1]))


def write_inputs(folder: Path, material: Material) -> None:
    prompts, held = np.array([0.0, 1e6]), np.array([0.0, 1e7])
    np.savez(
        folder / "p.npz",
        prefill_isl=prompts,
        prefill_ttft_ms=PREFILL_MS + prompts * PREFILL_MS_PER_TOKEN,
        decode_active_kv_tokens=held,
        decode_context_length=prompts,
        decode_itl=np.tile((DECODE_MS + held * DECODE_MS_PER_KV_TOKEN)[:, None], 2),
    )
    trace, fresh, lines = material.trace, itertools.count(), []
    for index, (prompt, output) in enumerate(
        zip(trace.input_tokens.tolist(), trace.output_tokens.tolist(), strict=True)
    ):
        ids = list(itertools.islice(trace.block_ids[index] if trace.block_ids else fresh, -(-prompt // 512)))
        timestamp = trace.arrival_s[index] * 1000
        lines.append({"timestamp": timestamp, "input_length": prompt, "output_length": output, "hash_ids": ids})
    (folder / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def figures(requests: pd.DataFrame) -> np.ndarray:
    ttft, tpot = requests.ttft_ms.astype(float), requests.tpot_ms.astype(float)
    return np.array([ttft.mean(), ttft.quantile(0.9), tpot.mean(), tpot.quantile(0.9)])


def main() -> None:
    names = [f"{latency} {statistic} (ms)" for latency in ("TTFT", "TPOT") for statistic in ("mean", "p90")]
    table("pdrun : Dynamo", "trace", "workers", "prefill busy", "KV blocks", *names, "largest difference")
    differences = []
    for path in sys.argv[1:]:
        material = load_material(Workload(1, isl_max=MAX_PROMPT, osl=1, trace=path, trace_limit=REQUESTS))
        prompt_s = (PREFILL_MS + material.trace.input_tokens * PREFILL_MS_PER_TOKEN).sum() / 1000
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), material)
            for workers, busy, blocks in CASES:
                case = (workers, 2 * busy * material.trace.arrival_s[-1] / prompt_s, blocks)
                mine, other = figures(ours(material, *case)), figures(theirs(Path(folder), *case))
                differences.append(np.abs(mine / other - 1).max())
                pairs = (f"{one:,.1f} : {two:,.1f}" for one, two in zip(mine, other, strict=True))
                name = "2agg" if "agg" in workers else "2p2d"
                row(Path(path).stem, name, f"{busy:.0%}", f"{blocks:,}", *pairs, f"{differences[-1]:.1%}")
    within = sum(difference <= TOLERANCE for difference in differences)
    print()
    verdict(within == len(differences), f"within {TOLERANCE:.0%}", f"{within} of {len(differences)} cases")


if __name__ == "__main__":
    main()
