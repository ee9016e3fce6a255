"""How each load generator is asked for a closed loop, and where it writes its figures."""

import csv
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rigs import peers
from rigs.tree import CLIENT_CORE, Tree

AUDIT_FAILED = 3  # pdrun's exit status for a point that ran and is marked invalid
PYTHONS = {"pdrun": Path(sys.executable)}
"""Of each installed version of pdrun that is measured."""


@dataclass(frozen=True)
class Load:
    streams: int
    rounds: int
    """Requests per stream."""
    isl: int = 128
    osl: int = 128
    limit_s: float = 300
    prompts: Path | None = None
    """A file of them for vLLM's bench, which then also saves each request's times."""

    @property
    def requests(self) -> int:
        return self.streams * self.rounds


class Latency(NamedTuple):
    """In milliseconds."""

    ttft_p50: float
    ttft_p99: float
    tpot_p50: float


def pdrun_command(url: str, load: Load, name: str = "pdrun") -> list[str]:
    return [
        str(PYTHONS[name].with_name("pdrun")),
        *f"""endpoint={url} workload.isl={load.isl} workload.osl={load.osl} load.concurrency=[{load.streams}]
        load.requests_per_user={load.rounds} load.min_requests=0 load.warmup_per_user=0 load.ramp_s=0
        load.timeout_s={load.limit_s} out=out""".split(),
    ]


def pdrun_summary(folder: Path) -> dict[str, str]:
    with (folder / "out/summary.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    return row


def pdrun_latency(folder: Path) -> Latency:
    row = pdrun_summary(folder)
    return Latency(*(float(row[column]) for column in ("ttft_ms_p50", "ttft_ms_p99", "tpot_ms_p50")))


def vllm_command(url: str, load: Load) -> list[str]:
    dataset = f"--dataset-name random --random-input-len {load.isl} --random-output-len {load.osl}"
    if load.prompts:
        dataset = f"--dataset-name custom --dataset-path {load.prompts} --custom-output-len {load.osl} --save-detailed"
    return [
        peers.program("vllm-rs"),
        *f"""bench serve --backend openai --base-url {url} --model {peers.MODEL} --tokenizer tokenizer {dataset}
        --max-concurrency {load.streams} --num-prompts {load.requests} --disable-tqdm --percentile-metrics ttft,tpot
        --metric-percentiles 50,99 --save-result --result-filename result.json""".split(),
    ]


def vllm_latency(folder: Path) -> Latency:
    result = json.loads((folder / "result.json").read_text())
    return Latency(result["median_ttft_ms"], result["p99_ttft_ms"], result["median_tpot_ms"])


def aiperf_command(url: str, load: Load) -> list[str]:
    return [
        peers.program("aiperf"),
        *f"""profile --url {url} --model {peers.MODEL} --tokenizer {peers.MODEL} --endpoint-type completions --streaming
        --isl {load.isl} --osl {load.osl} --concurrency {load.streams} --request-count {load.requests}
        --use-server-token-count --export-level summary --ui-type none --no-gpu-telemetry --no-server-metrics
        --workers-max 1 --record-processors 1 --artifact-dir out""".split(),
    ]


def aiperf_latency(folder: Path) -> Latency:
    result = json.loads((folder / "out/profile_export_aiperf.json").read_text())
    ttft = result["time_to_first_token"]
    return Latency(ttft["p50"], ttft["p99"], result["inter_token_latency"]["p50"])


def guidellm_command(url: str, load: Load) -> list[str]:
    return [
        peers.program("guidellm"),
        *f"""run --backend kind=openai_http,target={url},model={peers.MODEL},request_format=/v1/completions
        --tokenizer kind=hf_auto,model=tokenizer
        --data kind=synthetic_text,prompt_tokens={load.isl},output_tokens={load.osl}
        --profile kind=concurrent,streams={load.streams} --constraint kind=max_requests,count={load.requests}
        --output kind=json,path=result.json --disable-console""".split(),
    ]


def guidellm_latency(folder: Path) -> Latency:
    metrics = json.loads((folder / "result.json").read_text())["benchmarks"][0]["metrics"]
    # Its time_per_output_token_ms includes the wait for the first token; this one is the others' TPOT.
    ttft, tpot = (metrics[name]["successful"] for name in ("time_to_first_token_ms", "inter_token_latency_ms"))
    return Latency(ttft["percentiles"]["p50"], ttft["percentiles"]["p99"], tpot["percentiles"]["p50"])


class Client(NamedTuple):
    command: Callable[[str, Load], list[str]]
    latency: Callable[[Path], Latency]


CLIENTS = {
    "pdrun": Client(pdrun_command, pdrun_latency),
    "vllm-rs": Client(vllm_command, vllm_latency),
    "aiperf": Client(aiperf_command, aiperf_latency),
    "guidellm": Client(guidellm_command, guidellm_latency),
}


def add_version(name: str, python: Path) -> None:
    PYTHONS[name] = python.absolute()
    CLIENTS[name] = Client(partial(pdrun_command, name=name), pdrun_latency)


def run(name: str, url: str, load: Load, folder: Path, core: int = CLIENT_CORE) -> Tree:
    """Run a client to its end, in an empty folder."""
    env = peers.QUIET | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}  # it has one core
    if name not in PYTHONS:
        (folder / "tokenizer").symlink_to(peers.tokenizer())
    # The margin lets pdrun reach its own time limit and report the point.
    with Tree(CLIENTS[name].command(url, load), core, folder / "client.log", load.limit_s + 30, env) as client:
        status = client.wait()
    if status and not (name in PYTHONS and status == AUDIT_FAILED):
        raise client.failure(f"{name} exited with status {status}")
    return client
