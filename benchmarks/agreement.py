"""Whether pdrun and `vllm bench serve` agree on one real vLLM server, over alternating runs.

Usage: python benchmarks/agreement.py [ENGINE_PYTHON]    (default: the tests' CPU build)
"""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rigs.peers import NO_TELEMETRY, ROOT
from tables import row, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ISL, OSL, REQUESTS, RUNS = 128, 16, 12, 3
LIMIT_S = 900
PDRUN = str(Path(sys.executable).with_name("pdrun"))
Figures = tuple[int, int, float, float]
"""Input tokens, output tokens, median TTFT and median TPOT."""


def call(argv: list[str], folder: Path) -> None:
    subprocess.run(argv, cwd=folder, env=os.environ | NO_TELEMETRY, check=True, capture_output=True, timeout=LIMIT_S)


def ours(url: str, run: int, folder: Path) -> Figures:
    settings = f"workload.isl={ISL} workload.osl={OSL} load.concurrency=1 load.requests={REQUESTS} out={run}"
    call([PDRUN, f"endpoint={url}", *settings.split()], folder)
    (point,) = csv.DictReader((folder / str(run) / "summary.csv").read_text().splitlines())
    inputs, outputs = (round(float(point[f"{side}_tokens_mean"]) * REQUESTS) for side in ("input", "output"))
    return inputs, outputs, float(point["ttft_ms_p50"]), float(point["tpot_ms_p50"])


def theirs(python: str, url: str, run: int, folder: Path) -> Figures:
    # A new seed each time, or it would measure the prefix cache.
    options = f"""--base-url {url} --model {MODEL} --dataset-name random --random-input-len {ISL} --seed {run}
    --random-output-len {OSL} --num-prompts {REQUESTS} --max-concurrency 1 --ignore-eos --temperature 0
    --save-result --result-filename peer.json"""
    call([python, "-m", "vllm.entrypoints.cli.main", "bench", "serve", *options.split()], folder)
    result = json.loads((folder / "peer.json").read_text())
    return (
        result["total_input_tokens"],
        result["total_output_tokens"],
        result["median_ttft_ms"],
        result["median_tpot_ms"],
    )


def compare(python: str, url: str, folder: Path) -> None:
    table("One user on real vLLM", "run", "client", "input tokens", "output tokens", "TTFT p50, ms", "TPOT p50, ms")
    pairs = []
    for run in range(1, RUNS + 1):
        pairs.append((ours(url, run, folder), theirs(python, url, run, folder)))
        for name, figures in zip(("pdrun", "vllm bench serve"), pairs[-1], strict=True):
            row(run, name, *figures[:2], *(f"{ms:.1f}" for ms in figures[2:]))
    print()
    print(f"Token counts are equal in {sum(own[:2] == peer[:2] for own, peer in pairs)} of {RUNS} pairs of runs.")
    for index, name in ((2, "TTFT"), (3, "TPOT")):
        ratio = statistics.median(own[index] / peer[index] for own, peer in pairs)
        print(f"pdrun's median {name} is {ratio:.3f} times that of vllm bench serve.")


def main() -> None:
    python = str(Path(sys.argv[1] if sys.argv[1:] else ROOT / ".venv-vllm/bin/python").absolute())
    serve = [
        PDRUN,
        "serve",
        "topology=agg",
        "model=tiny",
        "hardware=cpu",
        "model.max_len=1024",
        f"engine.python={python}",
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, cwd=folder, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            url = next((line.strip() for line in server.stdout or () if line.startswith("http://")), None)
            compare(python, (url or sys.exit("vLLM did not start")).removesuffix("/v1"), Path(folder))
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    main()
