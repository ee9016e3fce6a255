"""The simulator as an engine: one process per worker, speaking vLLM's protocol or SGLang's."""

from collections.abc import Iterable, Iterator, Sequence

from engines.adapter import Engine, EngineSettings, Needs, Serving
from engines.problems import Problem, suggest
from engines.process import Network, Process, Worker, base_url, own_program, own_python
from engines.proxy.launch import pinned_routes, proxy_problems, proxy_process
from engines.routers import routers
from engines.sglang import metrics as sglang_metrics
from engines.sglang import router as sglang_router
from engines.sim.cost.operators import missing_rates
from engines.sim.spec import WorkerSpec, size_problems, worker_spec
from engines.stack import STACKS
from engines.topology import Role
from engines.vllm.metrics import COUNTERS, FLUSH_PATH, GAUGES, KV_USAGE

MAX_WORKERS = 128
PROTOCOLS = ("vllm", "sglang")


class Simulator(Engine):
    counters = COUNTERS
    gauges = GAUGES
    kv_usage = KV_USAGE
    flush_path = FLUSH_PATH

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.stack = STACKS.get(serving.engine.backend or "vllm")
        self._speaks_sglang = serving.engine.backend == "sglang"
        if self._speaks_sglang:
            self.flush_path = sglang_metrics.FLUSH_PATH
            self.threaded_router = serving.engine.router == "native"
            self.probe_entry, self.parser = sglang_router.probe_entry(serving.engine), sglang_router.PARSER

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        real_router = settings.backend == "sglang" and settings.router == "native"
        return Needs((sglang_router.PACKAGE,) if real_router else (), simulated=True, model_files="none")

    def problems(self) -> Iterator[Problem]:
        yield from self._routing_problems()
        hardware, topology = self.serving.hardware, self.serving.topology
        if hardware.is_cpu:
            fix = "name a GPU, such as hardware=h100, or run on the CPU for real with engine=vllm."
            yield Problem("hardware", "the simulator models GPUs only.", fix)
        yield from missing_rates(hardware, "the simulator")
        yield from size_problems(self.serving)
        if self.serving.engine.transfer != "nixl":
            yield Problem("engine.transfer", "the simulator models NIXL only.", "use engine.transfer=nixl.")
        if (workers := sum(role.workers for role in topology.roles.values())) > MAX_WORKERS:
            cause = f"{workers:,} workers are too many to simulate in real time, with a process each."
            yield Problem("topology", cause, f"keep the ratio and use at most {MAX_WORKERS}.")

    def _routing_problems(self) -> Iterator[Problem]:
        settings = self.serving.engine
        if self._speaks_sglang:
            yield from self.unused_settings("backend", "router_args", "routers", "router_env")
            yield from sglang_router.router_problems(self.serving)
            return
        yield from self.unused_settings("backend", "routers", "router_env")
        yield from proxy_problems(settings)
        if settings.backend not in (None, *PROTOCOLS):
            cause = f"the simulator does not speak the protocol of '{settings.backend}'."
            yield Problem("engine.backend", cause, suggest(settings.backend or "", PROTOCOLS))
        if settings.router == "native":
            fix = "use engine.router=builtin, or add engine.backend=sglang for SGLang's."
            yield Problem("engine.router", "the simulator has no router of its own.", fix)

    def warnings(self) -> Iterator[str]:
        for name, role in self.serving.topology.roles.items():
            if role.args:
                yield f"topology.{name}.args are a real engine's flags, and have no effect on the simulator."

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        servers = [process for worker in workers for process in self._servers(worker, network)]
        if not self._speaks_sglang:
            settings = self.serving.engine
            return [*servers, *routers(settings, network, lambda view: proxy_process(servers, view, settings.routing))]
        bootstrap_ports = {
            server.name: server.ports[1] for server in servers if server.role == "prefill" and server.url
        }
        return [*servers, *sglang_router.router_processes(self.serving, servers, bootstrap_ports, network)]

    def is_ready(self, process: Process, health_reply: str) -> bool:
        return sglang_router.router_is_ready(self.serving, process, health_reply)

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return pinned_routes(workers)

    def spec(self, role: Role) -> WorkerSpec:
        return worker_spec(self.serving, role)

    def _servers(self, worker: Worker, network: Network) -> Iterator[Process]:
        """The first share simulates the whole worker. The others only stand where an engine's ranks would."""
        listens = worker.role == "prefill" or (worker.role == "decode" and not self._speaks_sglang)
        # SGLang's routers give the host of prefill's URL as that of its bootstrap port.
        host = network.host(worker.node) if listens and self._speaks_sglang else network.http_host(worker.node)
        ports = network.take(worker.node, 2 if listens else 1)
        options = ["--host", host, "--port", str(ports[0])]
        if listens:
            options += ["--side-channel-host", network.host(worker.node), "--side-channel-port", str(ports[1])]
        if self._speaks_sglang:
            options += ["--role", worker.role]
        program = own_program("engines.sim.sglang_server" if self._speaks_sglang else "engines.sim.server")
        server = (*program, *options, "--spec", self.spec(worker.settings).to_json())
        for rank, share in enumerate(worker.shares):
            env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, share.gpus))}
            env |= {name: str(value) for name, value in worker.settings.env.items()}
            if rank:
                yield worker.process("", (), own_python("import signal; signal.pause()"), env, rank, on_host=True)
            else:
                yield worker.process(base_url(host, ports[0]), ports, server, env, on_host=True)
