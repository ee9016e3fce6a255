"""A run that has passed preflight: plain data, ready to be pickled for the node agent."""

from dataclasses import dataclass, field
from functools import cached_property

from engines.adapter import Engine
from engines.process import LOOPBACK, Device, Front, NodeBinding, Worker
from orchestrator.config.schema import Config
from orchestrator.facts.endpoint import Endpoint
from orchestrator.placement import Layout, place
from orchestrator.plan import Plan, make_plan, placeholder_bindings
from sweeps.traffic.material import Material


@dataclass(frozen=True)
class Job:
    config: Config
    material: Material | None
    """None for serve, whose requests are the user's own."""
    engine: Engine | None = None
    endpoint: Endpoint | None = None
    """A job has either an engine to launch or an endpoint."""
    layout: Layout | None = None
    devices: dict[str, tuple[Device, ...]] = field(default_factory=dict)
    """Each node's GPUs. For Slurm they are placeholders until the job runs."""
    warnings: list[str] = field(default_factory=list)

    @property
    def serve(self) -> bool:
        return self.material is None

    @property
    def simulated(self) -> bool:
        return self.engine.simulated if self.engine else bool(self.endpoint and self.endpoint.simulated)

    @property
    def gpus(self) -> int | None:
        if not self.engine:
            return self.config.gpus
        return 0 if self.config.hardware.is_cpu else self.config.topology.gpus

    @cached_property
    def workers(self) -> list[Worker]:
        return place(self.config.topology, self.layout, self.devices) if self.layout else []

    def plan(self, bindings: dict[str, NodeBinding] | None = None, front_host: str = LOOPBACK) -> Plan:
        """With placeholders, if no bindings are given."""
        if self.engine is None:
            return Plan(())
        front = Front(front_host, self.config.launcher.port)
        return make_plan(self.engine, self.workers, bindings or placeholder_bindings(self.devices), front)
