"""The simulator as an engine: one process per worker, behind the built-in proxy."""

import math
from collections.abc import Iterator, Sequence

from engines.adapter import Engine
from engines.memory import batch_limits, block_size, memory_budget
from engines.problems import Problem
from engines.process import Network, Process, Worker, own_program
from engines.proxy.launch import pinned_routes, proxy_process
from engines.sim.cost import RATES, cost_model
from engines.sim.scheduler import Limits
from engines.sim.spec import WorkerSpec
from engines.topology import Role
from engines.vllm_metrics import COUNTERS, FLUSH_PATH, KV_USAGE

MAX_WORKERS = 128


class Simulator(Engine):
    simulated = True
    counters = COUNTERS
    kv_usage = KV_USAGE
    flush_path = FLUSH_PATH

    def problems(self) -> Iterator[Problem]:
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
        servers = [self._server(worker, network) for worker in workers]
        return [*servers, proxy_process(servers, network, self.serving.engine.routing)]

    def probe_routes(self, workers: Sequence[Worker]) -> list[dict[str, str]]:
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

    def _server(self, worker: Worker, network: Network) -> Process:
        ports = network.take(worker.node, 1 if worker.role == "agg" else 2)
        options = ["--host", network.host(worker.node), "--port", str(ports[0])]
        if worker.role != "agg":
            options += ["--side-channel-port", str(ports[1])]
        return worker.process(
            network,
            ports,
            argv=(*own_program("engines.sim.server"), *options, "--spec", self.spec(worker.settings).to_json()),
            env={name: str(value) for name, value in worker.settings.env.items()},
        )
