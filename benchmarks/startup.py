"""How long `pdrun --help` and a dry run take, beside the smallest Hydra application in the same run.

Usage: python benchmarks/startup.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 15
TARGET_S = 1.0
PEER = "import hydra\nhydra.main(version_base='1.3')(lambda config: None)()\n"


def seconds(argv: list[str], folder: str) -> float:
    began = time.perf_counter()
    subprocess.run(argv, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    pdrun = str(Path(sys.executable).with_name("pdrun"))
    commands = {
        "an empty Hydra application, --help": [sys.executable, "empty.py", "--help"],
        "pdrun --help": [pdrun, "--help"],
        "pdrun dry run": [pdrun, "topology=2p-tp2_1d-tp4", "model=llama70b_fp8", "engine=vllm", "dry_run=true"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").write_text(PEER)
        rounds = [[seconds(argv, folder) for argv in commands.values()] for _ in range(ROUNDS + 1)][1:]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print(f"| command | median of {ROUNDS} | to the empty application | under {TARGET_S:g} s |\n|---|---|---|---|")
    for name, median in zip(commands, medians, strict=True):
        print(f"| {name} | {median:.2f} s | {median / medians[0]:.2f} | {'yes' if median < TARGET_S else 'NO'} |")


if __name__ == "__main__":
    main()
