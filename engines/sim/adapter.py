"""The simulator as an engine: one process per worker, behind the built-in proxy."""

import math
from collections.abc import Iterable, Iterator, Sequence

from engines.adapter import Engine, EngineSettings, Needs
from engines.memory import batch_limits, block_size, memory_budget
from engines.problems import Problem
from engines.process import Network, Process, Worker, base_url, own_program, own_python
from engines.proxy.launch import pinned_routes, proxy_problems, proxy_process
from engines.sim.cost import RATES, cost_model
from engines.sim.scheduler import Limits
from engines.sim.spec import WorkerSpec
from engines.topology import Role
from engines.vllm_metrics import COUNTERS, FLUSH_PATH, KV_USAGE

MAX_WORKERS = 128


class Simulator(Engine):
    counters = COUNTERS
    kv_usage = KV_USAGE
    flush_path = FLUSH_PATH

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(simulated=True, model_files="none")

    def problems(self) -> Iterator[Problem]:
        yield from self.unused_settings()
        yield from proxy_problems(self.serving.engine)
        if self.serving.engine.router != "builtin":
            yield Problem("engine.router", "the simulator has no router of its own.", "use engine.router=builtin.")
        hardware, topology = self.serving.hardware, self.serving.topology
        if hardware.is_cpu:
            fix = "name a GPU, such as hardware=h100, or run on the CPU for real with engine=vllm."
            yield Problem("hardware", "the simulator models GPUs only.", fix)
        elif missing := [rate for rate in RATES if getattr(hardware, rate) is None]:
            cause = f"the simulator needs {', '.join(missing)} for {hardware.name}."
            yield Problem("hardware", cause, "set them, or choose a preset such as hardware=h100.")
        if self.serving.engine.transfer != "nixl":
            yield Problem("engine.transfer", "the simulator models NIXL only.", "use engine.transfer=nixl.")
        if (workers := sum(role.workers for role in topology.roles.values())) > MAX_WORKERS:
            cause = f"{workers:,} workers are too many to simulate in real time, with a process each."
            yield Problem("topology", cause, f"keep the ratio and use at most {MAX_WORKERS}.")

    def warnings(self) -> Iterator[str]:
        for name, role in self.serving.topology.roles.items():
            if role.args:
                yield f"topology.{name}.args are a real engine's flags, and have no effect on the simulator."

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        servers = [process for worker in workers for process in self._servers(worker, network)]
        return [*servers, proxy_process(servers, network, self.serving.engine.routing)]

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return pinned_routes(workers)

    def spec(self, role: Role) -> WorkerSpec:
        model, hardware, topology = self.serving.model, self.serving.hardware, self.serving.topology
        limits, block = batch_limits(model, hardware, role), block_size(hardware, role)
        # A full pipeline has one batch in each stage, so it is modelled as pp schedulers that split the pool.
        pool_tokens = memory_budget(model, hardware, role).kv_tokens // role.pp
        peer_tp = min(other.tp for other in topology.roles.values())
        return WorkerSpec(
            model=model.path or "",
            max_len=model.context_len,
            vocab=model.shape.vocab,
            tp=role.tp,
            lanes=role.dp * role.pp,
            prefix_caching=role.prefix_caching,
            limits=Limits(
                kv_blocks=math.ceil(max(pool_tokens, model.context_len) / block),
                block_size=block,
                max_seqs=limits.seqs,
                max_batched_tokens=limits.tokens,
                chunked_prefill=role.chunked_prefill,
            ),
            cost=cost_model(model, hardware, role, peer_tp, crosses_nodes=topology.gpus > hardware.node_size),
        )

    def _servers(self, worker: Worker, network: Network) -> Iterator[Process]:
        """The first share simulates the whole worker. The others only stand where an engine's ranks would."""
        host, ports = network.http_host(worker.node), network.take(worker.node, 1 if worker.role == "agg" else 2)
        options = ["--host", host, "--port", str(ports[0])]
        if worker.role != "agg":
            options += ["--side-channel-host", network.host(worker.node), "--side-channel-port", str(ports[1])]
        server = (*own_program("engines.sim.server"), *options, "--spec", self.spec(worker.settings).to_json())
        for rank, share in enumerate(worker.shares):
            env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, share.gpus))}
            env |= {name: str(value) for name, value in worker.settings.env.items()}
            if rank:
                yield worker.process("", (), own_python("import signal; signal.pause()"), env, rank, on_host=True)
            else:
                yield worker.process(base_url(host, ports[0]), ports, server, env, on_host=True)
