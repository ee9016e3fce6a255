"""vLLM: prefill and decode over NIXL or Mooncake, or aggregated, behind the built-in proxy or vllm-router."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from engines.adapter import PORT_TAKEN_FIX, TRUST_REMOTE_CODE, Engine, EngineSettings, Needs, Serving, Symptom
from engines.flags import spell_flags
from engines.flags.dialect import Dialect
from engines.problems import Problem
from engines.process import Network, Process, Worker, base_url
from engines.proxy.launch import WARM_UP, pinned_routes, proxy_problems, proxy_process, warm_up_proxy
from engines.routers import routers
from engines.stack import STACKS
from engines.topology import Role
from engines.vllm import limits, router, rules
from engines.vllm.additions import SERVER
from engines.vllm.dialect import NEWEST, OLDEST, VLLM
from engines.vllm.metrics import COUNTERS, FLUSH_PATH, GAUGES, KV_USAGE
from engines.vllm.worker import launches, serves_on_each_node

_MORE_MEMORY = "raise the role's tp or gpu_memory_utilization, or lower model.max_len."
SYMPTOMS = (
    Symptom("Free memory on device", "free that GPU, or choose others with launcher.visible_devices."),
    Symptom("not enough GPU memory|No available memory for the cache blocks", _MORE_MEMORY),
    Symptom("To serve at least one request with the model's max seq len", _MORE_MEMORY),
    Symptom("ZMQError: Address already in use", PORT_TAKEN_FIX, hangs=True),  # the side channel's thread dies alone
    Symptom(r"Address already in use(?!\. Retrying)|EADDRINUSE", PORT_TAKEN_FIX),
    TRUST_REMOTE_CODE,
    Symptom("DeepEP kernels not found", "install DeepEP, or set the roles' args.all2all-backend=null."),
    Symptom("VLLM_SSM_CONV_STATE_LAYOUT", "set that variable to DS in the env of both roles."),
    Symptom("Prefix caching with heterogeneous", "set prefix_caching=false on both roles, or make their tp equal."),
    Symptom("RuntimeError: NIXL is not available", "install nixl in the engine's environment."),
    Symptom("NIXL compatibility hash mismatch", "give prefill and decode the same attention back end and flags."),
    Symptom("NIXL transfer failure", "check UCX_TLS and UCX_NET_DEVICES in the roles' env."),
    Symptom("RuntimeError: Mooncake is not available", "install mooncake-transfer-engine beside vLLM."),
    Symptom(
        "Mooncake (Transfer Engine initialization|batch memory registration) failed|pulling kv_caches for .* failed",
        "set device_name, or mooncake_protocol=tcp, in the roles' args.kv-transfer-config.kv_connector_extra_config.",
    ),
    Symptom(
        "error: (unrecognized arguments|argument )", "correct the role's args; `vllm serve --help=all` lists them."
    ),
)
# Mooncake's connector exports no series of its own.
MOONCAKE_LOG_COUNTERS = {"failed_transfers": r"pulling kv_caches for .* failed"}

ANY_PLATFORM = """
import vllm.platforms
if not vllm.platforms.current_platform.device_type:  # a login node with no GPU, where the parser could not be built
    from vllm.platforms.cpu import CpuPlatform
    vllm.platforms.current_platform = CpuPlatform()
"""
PARSER = f"""{ANY_PLATFORM}
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser, serve = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))

def parse(role, argv):
    if role == "router":
        from vllm_router.launch_router import parse_router_args
        args = parse_router_args(argv[3:])
        args._validate_router_args()
    else:
        args = parser.parse_args(argv[argv.index("serve"):])
        serve.validate(args)
    return args
"""


def with_profiler(process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process:
    # Python's stacks, and the API server's own trace, take minutes to write, while the worker serves nobody.
    lean = {"ignore_frontend": True, "torch_profiler_with_stack": False}
    config = {"profiler": "torch", "torch_profiler_dir": folder, **lean} if tool == "torch" else {"profiler": "cuda"}
    flags = spell_flags({} if "--profiler-config" in process.argv else {"profiler-config": config})
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"} if tool == "nsys" else {}  # Nsight loses forked ranks
    return replace(process, argv=(*process.argv, *flags), env=env | process.env)


class Vllm(Engine):
    api_key_env: str | None = "VLLM_API_KEY"
    counters = COUNTERS
    gauges = GAUGES
    kv_usage = KV_USAGE
    flush_path = FLUSH_PATH
    profile_paths = ("/start_profile", "/stop_profile")
    self_report_path = "/metrics"
    stack = STACKS["vllm"]
    symptoms = SYMPTOMS
    parser = PARSER

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self._native = serving.engine.router == "native"
        self.threaded_router = self._native
        self._mooncake = serving.engine.transfer == "mooncake" and serving.topology.disaggregated
        if self._mooncake:
            self.log_counters = MOONCAKE_LOG_COUNTERS
        elif self._native:
            self.probe_entry = WARM_UP
        if self._native and serving.topology.disaggregated:  # it neither checks a client's key nor passes it on
            self.api_key_env = None

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs((*rules.PACKAGES, router.PACKAGE), command="vllm", watched_env=rules.WATCHED_ENV)

    @classmethod
    def dialect(cls, settings: EngineSettings) -> Dialect:
        return VLLM

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        servers = [process for worker in workers for process in self._servers(worker, network)]
        fronts = routers(self.serving.engine, network, lambda view: self._router(servers, view))
        return [*servers, *fronts, *([warm_up_proxy(servers, network)] if self.probe_entry == WARM_UP else [])]

    def as_launched(self, role: str) -> Role:
        return limits.as_launched(limits.case_of(self.serving, role))

    def graph_batch(self, role: str) -> int | None:
        return limits.graph_batch(limits.case_of(self.serving, role))

    def is_ready(self, process: Process, health_reply: str) -> bool:
        native_router = self._native and process.role == "router"
        return not native_router or router.counts_every_worker(self.serving, health_reply)

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        """Nothing can pin Mooncake's requests, so it gets as many as there are pairs."""
        return ({} if self._mooncake else route for route in pinned_routes(list(_entries(workers))))

    def must_agree(self, self_report: str) -> dict[str, str]:
        """vLLM may override either, for the sake of an attention back end or of the checkpoint."""
        series = re.search(r"^vllm:cache_config_info\{(.*)\}", self_report, re.MULTILINE)
        labels = dict(re.findall(r'(\w+)="([^"]*)"', series[1])) if series else {}
        keys = {"cache_dtype": "model.kv_dtype"}
        topology = self.serving.topology
        sized_by_tp = self.serving.model.shape.linear_layers and topology.prefill.tp != topology.decode.tp
        if topology.prefill.block_size == topology.decode.block_size and not sized_by_tp:  # else NIXL pairs them
            keys["block_size"] = "block_size"
        return {key: labels[label] for label, key in keys.items() if label in labels}

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        return with_profiler(process, tool, folder)

    def problems(self) -> Iterator[Problem]:
        serving = self.serving
        if serving.install:
            yield from rules.install_problems(serving, serving.install)
        yield from rules.worker_problems(serving)
        if self._native:
            yield from self.unused_settings("router_args", "routers", "router_env")
            yield from router.router_problems(serving)
            return
        yield from self.unused_settings("routers", "router_env")
        yield from proxy_problems(serving.engine, has_native=True)
        if self._mooncake:
            cause = "the built-in proxy does not speak the hand-off of vLLM's Mooncake connector."
            yield Problem("engine.transfer", cause, "add engine.router=native, or use engine.transfer=nixl.")

    def role_problems(self) -> Iterator[Problem]:
        return rules.transfer_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        if not OLDEST <= limits.installed_release(self.serving) <= NEWEST:
            found, wanted = self.serving.version("vllm"), rules.REQUIREMENT
            yield f"vLLM {found} is outside the range that pdrun's flags were checked against ({wanted})."
        yield from rules.worker_warnings(self.serving)

    def _router(self, servers: Sequence[Process], network: Network) -> Process:
        if self._native:
            return router.router_process(self.serving, servers, network)
        return proxy_process(servers, network, self.serving.engine.routing)

    def _servers(self, worker: Worker, network: Network) -> Iterator[Process]:
        # The router tells decode to find Mooncake's bootstrap server at the host of prefill's URL.
        host_of = network.host if self._mooncake and worker.role == "prefill" else network.http_host
        program = (*self._program(), "serve", self.serving.weights)
        serving = worker.shares if serves_on_each_node(worker) else worker.shares[:1]
        ports = [network.take(share.node, 1) for share in serving]
        for launch in launches(self.serving, worker, network):
            if not launch.serves:
                yield launch.process(program, "")
                continue
            host, (port,) = host_of(launch.node), ports[launch.node_rank]
            launch.flags = {"host": host, "port": port, **launch.flags}
            launch.add(SERVER, limits.case_of(self.serving, worker.role))
            yield replace(launch.process(program, base_url(host, port), (port,)), node_rank=0)

    def _program(self) -> tuple[str, ...]:
        install = self.serving.install
        if install and install.command:
            return (install.command,)
        if install or self.serving.engine.python:
            return (self.serving.python, "-m", "vllm.entrypoints.cli.main")
        return ("vllm",)


def _entries(workers: Sequence[Worker]) -> Iterator[Worker]:
    """A worker that serves on each node is, to a router, a worker for each."""
    for worker in workers:
        yield worker
        for rank in range(1, len(worker.shares) if serves_on_each_node(worker) else 0):
            yield replace(worker, name=f"{worker.name}.{rank}")
