"""Every config key, with its type and default. The groups' own types live with the code that uses them."""

from dataclasses import dataclass, field
from typing import Any

from engines.adapter import EngineSettings
from engines.hardware import Hardware
from engines.model import Model
from engines.settings import setting
from engines.topology import Topology
from orchestrator.doctor.settings import Doctor
from sweeps.settings import Load, Slo, Workload
from sweeps.sizing import Sizing
from sweeps.telemetry.settings import Profile, Telemetry


@dataclass
class Launcher:
    name: str = setting("local", one_of=("local",))
    visible_devices: Any = None
    """GPU indices or UUIDs, as a list or as in CUDA_VISIBLE_DEVICES, which they may only narrow."""
    port: int | None = setting(None, at_least=1, at_most=65535)
    """Where the router listens. Default: a free port."""
    startup_timeout_s: float = setting(1800.0, above=0)


@dataclass
class Config:
    topology: Topology = field(default_factory=Topology)
    model: Model = field(default_factory=Model)
    engine: EngineSettings = field(default_factory=EngineSettings)
    hardware: Hardware = field(default_factory=Hardware)
    launcher: Launcher = field(default_factory=Launcher)
    workload: Workload = field(default_factory=Workload)
    load: Load = field(default_factory=Load)
    slo: Slo = field(default_factory=Slo)
    sizing: Sizing = field(default_factory=Sizing)
    telemetry: Telemetry = field(default_factory=Telemetry)
    profile: Profile = field(default_factory=Profile)
    doctor: Doctor = field(default_factory=Doctor)
    endpoint: str | None = None
    """The base URL of a server that already runs. Nothing is launched."""
    gpus: int | None = setting(None, at_least=1)
    """Behind the endpoint, for per-GPU figures."""
    dry_run: bool = False
    out: str | None = None
