"""A run that has passed preflight: plain data, ready to be pickled for the node agent."""

from dataclasses import dataclass, field

from engines.adapter import Engine
from engines.process import NodeBinding, Worker
from orchestrator.config.schema import Config
from orchestrator.facts.endpoint import Endpoint
from orchestrator.plan import Plan, make_plan
from sweeps.traffic.material import Material


@dataclass(frozen=True)
class Job:
    config: Config
    material: Material | None
    """None for serve, whose requests are the user's own."""
    engine: Engine | None = None
    endpoint: Endpoint | None = None
    """A job has either an engine to launch or an endpoint."""
    workers: list[Worker] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def serve(self) -> bool:
        return self.material is None

    @property
    def simulated(self) -> bool:
        return self.engine.simulated if self.engine else bool(self.endpoint and self.endpoint.simulated)

    @property
    def gpus(self) -> int | None:
        return sum(len(worker.gpus) for worker in self.workers) if self.engine else self.config.gpus

    def plan(self, bindings: dict[str, NodeBinding]) -> Plan:
        return make_plan(self.engine, self.workers, bindings, self.config.launcher.port) if self.engine else Plan(())
