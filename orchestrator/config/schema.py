"""Every config key, with its type and default. The groups' own types live with the code that uses them."""

from dataclasses import dataclass, field

from engines.adapter import EngineSettings
from engines.hardware import Hardware
from engines.model import Model
from engines.settings import setting
from engines.topology import Topology
from orchestrator.config.doctor import Doctor
from orchestrator.config.launcher import LauncherSettings
from sweeps.planner.settings import Planning
from sweeps.settings import Load, Slo, Workload
from sweeps.sizing import Sizing
from sweeps.telemetry.settings import Profile, Telemetry


@dataclass
class Config:
    topology: Topology = field(default_factory=Topology)
    model: Model = field(default_factory=Model)
    engine: EngineSettings = field(default_factory=EngineSettings)
    hardware: Hardware = field(default_factory=Hardware)
    launcher: LauncherSettings = field(default_factory=LauncherSettings)
    workload: Workload = field(default_factory=Workload)
    load: Load = field(default_factory=Load)
    slo: Slo = field(default_factory=Slo)
    sizing: Sizing = field(default_factory=Sizing)
    telemetry: Telemetry = field(default_factory=Telemetry)
    profile: Profile = field(default_factory=Profile)
    doctor: Doctor = field(default_factory=Doctor)
    plan: Planning = field(default_factory=Planning)
    endpoint: str | None = None
    """The base URL of a server that already runs. Nothing is launched."""
    gpus: int | None = setting(None, at_least=1)
    """Behind the endpoint, for per-GPU figures; or the budget of `pdrun plan`."""
    dry_run: bool = False
    out: str | None = None
