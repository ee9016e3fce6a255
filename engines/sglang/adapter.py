"""SGLang: prefill and decode that meet through a bootstrap port, or aggregated, behind either router."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from engines.adapter import PORT_TAKEN_FIX, TRUST_REMOTE_CODE, Engine, EngineSettings, Needs, Serving, Symptom
from engines.flags.dialect import Dialect
from engines.problems import Problem
from engines.process import Network, Process, Worker, base_url
from engines.proxy.launch import pinned_routes
from engines.rules import shared_settings
from engines.sglang import limits, router
from engines.sglang.additions import SERVER
from engines.sglang.dialect import SGLANG
from engines.sglang.metrics import COUNTERS, FLUSH_PATH, GAUGES, KV_USAGE, SELF_REPORT_PATH
from engines.sglang.rules import PACKAGES, WATCHED_ENV, transfer_problems, worker_problems, worker_warnings
from engines.sglang.worker import SHM_PATTERNS, launches
from engines.stack import STACKS
from engines.topology import Role

SYMPTOMS = (
    Symptom("The memory capacity is unbalanced", "free that GPU, or choose others with launcher.visible_devices."),
    Symptom(
        "Not enough memory. Please try to increase|Loaded weights leave no GPU memory",
        "raise the role's tp or gpu_memory_utilization.",
    ),
    Symptom(
        "CUDA out of memory|Capture cuda graph failed",
        "lower the role's gpu_memory_utilization or max_num_batched_tokens, or set its eager=true.",
    ),
    Symptom("is greater than the derived context_length", "lower model.max_len."),
    Symptom("Server error: .*ddress already in use", PORT_TAKEN_FIX, hangs=True),  # the bootstrap thread dies alone
    Symptom("Port is already in use|is used by a process already|ddress already in use|EADDRINUSE", PORT_TAKEN_FIX),
    TRUST_REMOTE_CODE,
    Symptom("DeepEP is not installed", "install DeepEP, or set the roles' args.moe-a2a-backend=null."),
    Symptom(
        "unrecognized arguments.*--(attn-dp-size|disaggregation-decode-first-token-stream)",
        "this SGLang is older than pdrun took it to be; set engine.version.",
    ),
    Symptom("Please install mooncake", "install mooncake-transfer-engine in the engine's environment."),
    Symptom("Please install NIXL", "install nixl in the engine's environment."),
    Symptom(
        "Mooncake Transfer Engine initialization failed",
        "name the RDMA devices in the roles' args.disaggregation-ib-device, or use engine.transfer=mooncake_tcp.",
    ),
    Symptom("pin_memory=True requires a CUDA", "this version's prefill needs CUDA to send KV; use topology=agg."),
    Symptom("Page size mismatch", "give both roles the same block_size and attention back end."),
    Symptom("KV (cache dtype|layout) mismatch", "set model.kv_dtype, and give both roles the same attention back end."),
    Symptom("Decode pp size", "set topology.decode.pp to 1, or to that of prefill."),
    Symptom(
        "Prefill (bootstrap|transfer) failed|Decode (handshake|transfer) failed|Lost connection with prefill instance",
        "check that the nodes reach each other and that engine.transfer suits the network; see the other role's log.",
    ),
    Symptom("atchdog timeout", "a step hung; if it was compiling kernels, raise the role's args.watchdog-timeout."),
    Symptom(
        "error: (unrecognized arguments|ambiguous option|argument )",
        "correct the role's args or engine.router_args; `sglang serve --help` lists the workers' flags.",
    ),
)
# An attention back end may override the page size, and a model the KV dtype.
REPORTED = {
    "block_size": "page_size",
    "model.kv_dtype": "kv_cache_dtype",
    "model.dtype": "dtype",
    "model.max_len": "context_length",
    "model.path": "served_model_name",
    "engine.python": "version",
}


class Sglang(Engine):
    counters = COUNTERS
    gauges = GAUGES
    kv_usage = KV_USAGE
    flush_path = FLUSH_PATH
    profile_paths = ("/start_profile", "/stop_profile")
    self_report_path = SELF_REPORT_PATH
    stack = STACKS["sglang"]
    symptoms = SYMPTOMS
    parser = router.PARSER

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.probe_entry = router.probe_entry(serving.engine)
        self.threaded_router = serving.engine.router == "native"
        self.reported = shared_settings(serving, REPORTED)

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(("sglang", router.PACKAGE, *PACKAGES), command="sglang", watched_env=WATCHED_ENV)

    @classmethod
    def dialect(cls, settings: EngineSettings) -> Dialect:
        return SGLANG

    def problems(self) -> Iterator[Problem]:
        yield from self.unused_settings("router_args", "routers", "router_env")
        yield from worker_problems(self.serving)
        yield from router.router_problems(self.serving)

    def role_problems(self) -> Iterator[Problem]:
        return transfer_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        return worker_warnings(self.serving)

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        servers, bootstrap_ports = [], {}
        program = (self.serving.python, "-m", "sglang.launch_server")
        for worker in workers:
            for launch in launches(self.serving, worker, network):
                launch.add(SERVER, limits.case_of(self.serving, worker.role))
                url = base_url(launch.flags["host"], launch.flags["port"])  # later nodes serve their ranks' metrics
                servers.append(launch.process(program, url, shm_patterns=SHM_PATTERNS))
                if worker.role == "prefill":
                    bootstrap_ports[worker.name] = launch.flags["disaggregation-bootstrap-port"]
        return [*servers, *router.router_processes(self.serving, servers, bootstrap_ports, network)]

    def as_launched(self, role: str) -> Role:
        return limits.as_launched(limits.case_of(self.serving, role))

    def graph_batch(self, role: str) -> int | None:
        return limits.graph_batch(limits.case_of(self.serving, role))

    def is_ready(self, process: Process, health_reply: str) -> bool:
        return router.router_is_ready(self.serving, process, health_reply)

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return pinned_routes(workers)

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        """For nsys, SGLang wants a body in the POST that starts it."""
        return replace(process, env=process.env | {"SGLANG_TORCH_PROFILER_DIR": folder}) if tool == "torch" else None
