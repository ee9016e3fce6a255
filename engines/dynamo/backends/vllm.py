"""vLLM under Dynamo."""

from collections.abc import Iterator
from dataclasses import replace

from engines.adapter import EngineSettings, Needs, Serving
from engines.dynamo import releases
from engines.dynamo.backends.base import EVENTS, Wrapper
from engines.flags import release
from engines.flags.launch import Launch
from engines.problems import Problem
from engines.process import Network, Process, Worker
from engines.vllm import rules
from engines.vllm.adapter import ANY_PLATFORM, Vllm
from engines.vllm.dialect import BOOTSTRAP_PORT_ENV, VLLM
from engines.vllm.worker import launches, serves_on_each_node

HYBRID = "data-parallel-hybrid-lb"


class VllmBackend(Wrapper):
    wraps = Vllm
    dialect = replace(VLLM, completed=(*VLLM.completed, EVENTS), whole=(*VLLM.whole, "connector"))
    parser = f"""{ANY_PLATFORM}
import os
from dynamo.vllm.args import parse_args

def parse_worker(argv):
    return parse_args()

# Every worker is given one. Without it, the parser fails on a host that has no route out.
os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
"""

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        if self.release.has(releases.CONTROL_ROUTES):
            self.flush_path, self.profile_paths = "/engine/flush_cache", self._profile_paths()

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(rules.PACKAGES, watched_env=rules.WATCHED_ENV)

    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        for launch in launches(self.serving, worker, network):
            launch.dialect = self.dialect
            launch.flags = {"model": self.serving.weights, **self._role_flags(worker), **launch.flags}
            if BOOTSTRAP_PORT_ENV in launch.env:  # Dynamo sends decode to this address, by default loopback
                launch.flags["data-parallel-address"] = launch.env["VLLM_DP_MASTER_IP"] = network.host(worker.node)
            if not self.release.has(releases.ROLE_FLAG):  # or it adds a connector of its own
                launch.flags["connector"] = "none"
            if len(worker.shares) == 1 and VLLM.given(worker.settings.args).get(HYBRID):  # vLLM wants both
                launch.flags.setdefault("data-parallel-size-local", worker.settings.dp)
            if launch.serves:
                self._publish(launch, network)
            yield launch.process(program, "", health_path="/health" * launch.serves)

    def _publish(self, launch: Launch, network: Network) -> None:
        """vLLM adds each DP rank's number to a TCP port, which it binds only as a wildcard."""
        worker, events = launch.worker, self._own_events(launch, enable_kv_cache_events=True)
        ranks = launch.flags.get("data-parallel-size-local") or worker.settings.dp
        first = launch.flags.get("data-parallel-start-rank") or 0
        if events is not None:
            socket = f"ipc://{network.bindings[launch.node].scratch}/{worker.name}-events"
            endpoint = f"tcp://*:{launch.take(network, ranks) - first}" if worker.settings.dp > 1 else socket
            launch.flags[EVENTS] = events | {"endpoint": endpoint}
        elif not self.release.has(releases.WITHOUT_NATS):  # it publishes unasked, and all at one port
            launch.env["DYN_VLLM_KV_EVENT_PORT"] = str(launch.take(network, ranks) - first)

    def hears_every_rank(self, worker: Worker) -> bool:
        """A process listens on its own node only."""
        return len(worker.shares) == 1 or worker.settings.dp == 1 or serves_on_each_node(worker)

    def first_share_has_every_rank(self) -> bool:
        return not any(VLLM.given(role.args).get(HYBRID) for role in self.serving.topology.roles.values())

    def must_agree(self, self_report: str) -> dict[str, str]:
        return self.engine.must_agree(self_report)

    def problems(self) -> Iterator[Problem]:
        serving, pinned = self.serving, self.release.pinned("vllm")
        if install := serving.install:
            nixl = release(self.release.pinned("nixl"), 1 if self.release.number < releases.NEWEST else 2)
            yield from rules.install_problems(serving, install, "'ai-dynamo[vllm]'", (*nixl, 0)[:2])
            if self.release.number == releases.NEWEST and release(serving.version("vllm")) > release(pinned):
                cause = f"{self.release} imports what vLLM {serving.version('vllm')} no longer has."
                fix = f"give Dynamo an environment of its own, with vllm=={pinned}."
                yield Problem("engine.python", cause, fix, forceable=True)
        for name, role in serving.topology.roles.items():
            spans = role.gpus_per_worker > serving.hardware.node_size
            if spans and self.release.number < releases.HEADLESS_VLLM:
                cause = f"the vLLM worker of {self.release} cannot span nodes, and one of these would."
                fix = f"use smaller workers, or Dynamo {releases.dotted(releases.HEADLESS_VLLM)} or later."
                yield Problem(f"topology.{name}", cause, fix)
        yield from rules.worker_problems(serving)

    def warnings(self) -> Iterator[str]:
        yield from self._unpinned("vllm", "vLLM")
        yield from rules.worker_warnings(self.serving)
