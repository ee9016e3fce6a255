"""Dynamo's simulated workers."""

import math
from collections.abc import Iterator

from engines.adapter import Counter, EngineSettings, Needs, Serving
from engines.dynamo import releases
from engines.dynamo.backends.base import Backend
from engines.flags import Flags, gpu_env, passed_env
from engines.flags.dialect import Dialect, Reading, switch
from engines.flags.launch import Launch
from engines.memory import batch_limits, block_size, memory_budget
from engines.problems import Problem
from engines.process import Network, Process, Worker, own_python
from engines.sim.adapter import Simulator
from engines.topology import Role


class MockerBackend(Backend):
    dialect = Dialect(
        wiring={"model-path": "model.path", "num-workers": "{role}.workers", "bootstrap-ports": "topology"},
        readings=(
            Reading("data-parallel-size", "dp"),
            Reading("block-size", "block_size"),
            Reading("max-num-seqs", "max_num_seqs"),
            Reading("max-num-batched-tokens", "max_num_batched_tokens"),
            Reading("max-model-len", "max_len"),
            Reading("enable-chunked-prefill", "chunked_prefill", switch),
            Reading("enable-prefix-caching", "prefix_caching", switch),
        ),
        known=("num-gpu-blocks-override", "kv-bytes-per-token"),
        has_no_form=lambda name: name.startswith("enable-"),
        name_flag="model-name",
    )
    parser = """
from dynamo.mocker.args import parse_args

def parse_worker(argv):
    return parse_args()
"""

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        simulator = Simulator(serving)
        self.counters = {"requests": Counter("dynamo_component_requests_total", {"dynamo_endpoint": "generate"})}
        self.gauges = {name: simulator.gauges[name] for name in ("waiting", "running")}
        self.kv_usage, self.stack = simulator.kv_usage, simulator.stack

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(simulated=True, model_files="tokenizer")

    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        """The first share simulates the whole worker. The others only stand where an engine's ranks would."""
        flags = self._role_flags(worker) | self._flags(worker.settings)
        yield Launch(self.dialect, worker, 0, flags, gpu_env(worker.shares[0].gpus)).process(program, "")
        for rank, share in enumerate(worker.shares[1:], 1):
            argv, env = own_python("import signal; signal.pause()"), gpu_env(share.gpus)
            yield worker.process(
                "", (), argv, env | passed_env(worker.settings.env), rank, on_host=True, health_path=""
            )

    def problems(self) -> Iterator[Problem]:
        if self.serving.engine.transfer != "nixl":
            yield Problem("engine.transfer", "Dynamo's mocker moves no KV, by any means.", "remove it.")
        if self.serving.model.speculative.method:
            yield Problem("model.speculative.method", "Dynamo's mocker does not speculate.", "use engine=sim.")
        for name, role in self.serving.topology.roles.items():
            for key, given in {"pp": role.pp > 1, "ep": role.ep > 1, "eager": role.eager}.items():
                if given:
                    yield Problem(f"topology.{name}.{key}", "Dynamo's mocker has no such setting.", "remove it.")

    def warnings(self) -> Iterator[str]:
        yield "Dynamo's mocker takes the same time for any model, GPU and tp, which set only the size of its KV pool."

    def _flags(self, role: Role) -> Flags:
        model, hardware, has = self.serving.model, self.serving.hardware, self.release.has
        limits, block = batch_limits(model, hardware, role), block_size(hardware, role)
        return {
            "model-path": self.serving.weights,
            "model-name": self.dialect.served_name(model, self.serving.topology),
            "max-model-len": (role.max_len or model.context_len) if has(releases.MOCKER_CONTEXT) else None,
            "data-parallel-size": role.dp if role.dp > 1 else None,
            "block-size": block,
            "num-gpu-blocks-override": math.ceil(memory_budget(model, hardware, role).kv_tokens / block),
            "kv-bytes-per-token": math.ceil(model.kv_bytes_per_token(1)) if has(releases.ROLE_FLAG) else None,
            "max-num-seqs": limits.seqs,
            "max-num-batched-tokens": limits.tokens,
            "enable-chunked-prefill": None if role.chunked_prefill else False,
            "enable-prefix-caching": None if role.prefix_caching else False,
        }
