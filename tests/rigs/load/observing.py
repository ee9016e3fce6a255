"""The agent's observer in the test's own process, before workers that are only pages of metrics."""

import contextlib
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx

from orchestrator.agent.observer import WorkerObserver
from orchestrator.agent.view import launched_view
from orchestrator.facts import nvml
from orchestrator.job.channel import Progress
from orchestrator.job.plan import Plan
from sweeps.store.run_folder import RunFolder


class Watch:
    def __init__(self):
        self.progress = Progress()

    def call(self, blocking):
        return blocking()

    def map(self, blocking, items):
        return list(map(blocking, items))

    def check(self, *arguments):
        pass

    sleep = enter = check


@contextlib.contextmanager
def pages(answer):
    """Yields the URL of a server whose answer(path) gives a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            status, text = answer(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def deployed(job, answer):
    """The job's processes as one server, at which each one's paths begin with its name."""
    with pages(answer) as url, httpx.Client(trust_env=False, verify=False) as client:
        plan = Plan(tuple(replace(p, url=p.url and f"{url}/{p.name}") for p in job.plan().processes))
        yield SimpleNamespace(
            plan=plan,
            engine=job.engine,
            client=client,
            routes=({},),
            cpu_s=lambda processes: {"router": time.monotonic() / 2},
            gpu_samples=lambda: {worker.name: nvml.sample(worker.gpus) for worker in plan.workers},
            log_counters=lambda worker: {},
        )


def observing(job, deployment, config=None):
    view = launched_view(job, deployment)
    return WorkerObserver(config or job.config, RunFolder(Path()), Watch(), view, {}, deployment)


def vllm_page(role, requests, dp=1, block_size=16, cached=0, **more):
    source = "external_kv_transfer" if role == "decode" else "local_compute"
    lines = []
    for rank in range(dp):
        labels, own = f'engine="{rank}",model_name="m"', requests / dp
        lines += [
            f'vllm:cache_config_info{{block_size="{block_size}",enable_prefix_caching="True",engine="{rank}"}} 1.0',
            f'vllm:request_success_total{{{labels},finished_reason="length"}} {own}',
            f'vllm:prompt_tokens_by_source_total{{{labels},source="{source}"}} {100 * own}',
            f'vllm:prompt_tokens_by_source_total{{{labels},source="local_cache_hit"}} {cached * own}',
            *(f"vllm:{name}{{{labels}}} 0" for name in ("kv_cache_usage_perc", "num_requests_running")),
            *(f"vllm:{name}{{{labels}}} {value * own}" for name, value in more.items()),
        ]
    return "\n".join(lines)
