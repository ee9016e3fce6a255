"""How long a plan takes to rank its layouts, and where it puts a published recipe.

Usage: python benchmarks/ranking.py speed [GPUS...]     (default 8 72)
       python benchmarks/ranking.py recipe
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import row, table, verdict

import conf

PDRUN = Path(sys.executable).with_name("pdrun")
RACK = ("model=deepseek_r1", "model.quantization=nvfp4", "model.kv_dtype=fp8", "hardware=gb200", "engine=sglang")
BUDGETS = {8: (5, ("model=llama8b", "hardware=h100", "engine=vllm")), 72: (15, RACK)}
"""By GPUs: the target in seconds, and what is planned."""
ALIASES = ("auto", "summarization")
RECIPE = "10p-tp4_1d-dp32-ep32"
"""srt-slurm's recipes/gb200-fp4/8k1k/max-tpt.yaml."""
SLOS = ((1000, 50), (5000, 100), (5000, 20))


def dry_run(*words: str) -> tuple[list[dict], float]:
    """The ranking, and the seconds of the whole command, with its imports, its map and its page."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        subprocess.run([PDRUN, "plan", *words, "dry_run=true", f"out={folder}"], stdout=subprocess.DEVNULL, check=True)
        seconds = time.monotonic() - began
        return json.loads(Path(folder, "verdict.json").read_text())["ranking"], seconds


def speed(budgets: list[int]) -> None:
    presets = sorted(file.stem for file in Path(conf.__path__[0], "workload").glob("*.yaml"))
    for gpus in budgets:
        (target_s, words), times = BUDGETS[gpus], []
        table(f"{gpus} GPUs: {' '.join(words)}", "workload", "layouts", "seconds", "best")
        for name in (name for name in presets if name not in ALIASES):
            ranking, seconds = dry_run(f"gpus={gpus}", f"workload={name}", *words)
            times.append(seconds)
            row(name, len(ranking), f"{seconds:.1f}", ranking[0]["topology"])
        print()
        verdict(max(times) < target_s, f"every ranking takes under {target_s} s", f"at most {max(times):.1f}")


def recipe() -> None:
    table(f"{RECIPE}, predicted", "TTFT/TPOT (ms)", "place", "share of the best goodput", "the first five")
    for ttft_ms, tpot_ms in SLOS:
        question = ("workload.isl=8192", "workload.osl=1024", f"slo.ttft_ms={ttft_ms}", f"slo.tpot_ms={tpot_ms}")
        best: dict[str, float] = {}
        for entry in dry_run("gpus=72", *RACK, *question, "plan.map=false")[0]:
            best.setdefault(entry["topology"], entry["goodput_req_s"])
        names, share = list(best), best[RECIPE] / max(best.values())
        row(f"{ttft_ms}/{tpot_ms}", f"{names.index(RECIPE) + 1} of {len(names)}", f"{share:.0%}", ", ".join(names[:5]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed", *budgets]:
            speed(list(map(int, budgets or BUDGETS)))
        case ["recipe"]:
            recipe()
        case _:
            sys.exit(__doc__)
