"""How long `pdrun predict` takes, and how well virtual time agrees with real time.

Usage: python benchmarks/prediction.py speed AZURE_CONVERSATION_TRACE
       python benchmarks/prediction.py agreement
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from tables import ratio, row, table, verdict

PDRUN = Path(sys.executable).with_name("pdrun")
ROUNDS = 5
LIBRARIES = "import hydra, jinja2, pandas, pyarrow.parquet, rich.console"
TOLERANCE = 0.05
CONFIG = ("engine=sim", "hardware=h100", "model=llama70b_fp8", "topology=2p-tp2_1d-tp2", "workload.isl=3000")
LOAD = ("workload.osl=50", "load.concurrency=[1,8,24]", "load.requests_per_user=4", "load.min_requests=6")
FIGURES = ["ttft_ms_mean", "ttft_ms_p90", "tpot_ms_mean", "e2e_ms_mean", "output_tok_s"]


def seconds(words: list[str]) -> tuple[float, float]:
    """Until the last result was on the screen, and until the command ended."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with subprocess.Popen([PDRUN, *words, f"out={folder}"], stdout=subprocess.PIPE) as process:
            lines = [time.perf_counter() - began for _ in process.stdout]
        if process.returncode:
            sys.exit(f"pdrun {' '.join(words)} ended with status {process.returncode}")
        return lines[-2], time.perf_counter() - began


def importing_s() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", LIBRARIES], check=True)
    return time.perf_counter() - began


def speed(trace: str) -> None:
    cases = {"the default sweep": (2, []), "the trace, on 2p2d": (10, ["topology=2p2d", f"workload.trace={trace}"])}
    table("Speed", "of", "results on screen (s)", "command ended (s)", "imports (s)", "ended / imports", "target (s)")
    for name, (target_s, words) in cases.items():
        rounds = [(*seconds(["predict", *words, "hardware=h100"]), importing_s()) for _ in range(ROUNDS)]
        shown, ended, imports = map(statistics.median, zip(*rounds, strict=True))
        row(name, *(f"{each:.1f}" for each in (shown, ended, imports)), ratio(ended, imports), target_s)


def summary(*words: str) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([PDRUN, *words, *CONFIG, *LOAD, f"out={folder}"], stdout=subprocess.DEVNULL, check=False)
        return pd.read_csv(Path(folder, "summary.csv")).set_index("concurrency")


def agreement() -> None:
    table("Virtual time : real time", "protocol", "users", *FIGURES, "largest difference")
    differences = []
    for backend in ("vllm", "sglang"):
        virtual, real = (summary(*command, f"engine.backend={backend}") for command in (["predict"], []))
        for users in real.index:
            pairs = [(virtual.loc[users, name], real.loc[users, name]) for name in FIGURES]
            differences.append(max(abs(one / other - 1) for one, other in pairs))
            flags = "" if real.loc[users, "valid"] else f" ({real.loc[users, 'flags']})"
            row(
                backend, users, *(f"{one:,.1f} : {other:,.1f}" for one, other in pairs), f"{differences[-1]:.1%}{flags}"
            )
    print()
    verdict(max(differences) <= TOLERANCE, f"within {TOLERANCE:.0%}", f"at most {max(differences):.1%}")


if __name__ == "__main__":
    {"speed": speed, "agreement": agreement}[sys.argv[1]](*sys.argv[2:])
