"""Every config key, with its type and default. The groups' own types live with the code that uses them."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from engines.adapter import EngineSettings
from engines.hardware import Hardware
from engines.model import Model
from engines.settings import setting
from engines.topology import Topology
from orchestrator.config.doctor import Doctor
from orchestrator.config.launcher import LauncherSettings
from sweeps.accuracy.settings import Accuracy
from sweeps.planner.settings import Planning
from sweeps.settings import Load, Slo, Workload
from sweeps.sizing import Sizing
from sweeps.store.run_folder import RunFolder, reading
from sweeps.store.shapes import check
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
    accuracy: Accuracy = field(default_factory=Accuracy)
    doctor: Doctor = field(default_factory=Doctor)
    plan: Planning = field(default_factory=Planning)
    endpoint: str | None = None
    """The base URL of a server that already runs. Nothing is launched."""
    gpus: int | None = setting(None, at_least=1)
    """Behind the endpoint, for per-GPU figures; or the budget of `pdrun plan`."""
    name: str | None = None
    """The run's label in reports, in `pdrun list` and in its folder's name."""
    note: str | None = None
    force: bool = False
    """A refusal that rests on an estimate, or on a rule of pdrun's own, is only a warning."""
    dry_run: bool = False
    out: str | None = None


def saved_config(folder: RunFolder, record: dict[str, Any]) -> Config:
    """The config in a record of the folder's run.json."""
    with reading(folder.info_file):
        check(folder.info_file, record["config"], Config)
        config: Config = _rebuilt(Config, record["config"])
        return config


def _rebuilt(declared: Any, value: Any) -> Any:
    """Not through OmegaConf, which would expand a ${...} in the user's text once more. An unknown key is an error."""
    if isinstance(declared, type) and is_dataclass(declared):
        types = {spec.name: spec.type for spec in fields(declared)}
        return declared(**{name: _rebuilt(types.get(name), each) for name, each in value.items()})
    return value
