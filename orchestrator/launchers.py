"""The launchers, by launcher.name."""

from orchestrator.config.launcher import LauncherSettings
from orchestrator.job.launcher import Launcher
from orchestrator.job.local import LocalLauncher
from orchestrator.slurm.launcher import SlurmLauncher


def launcher_for(settings: LauncherSettings) -> Launcher:
    return {"local": LocalLauncher, "slurm": SlurmLauncher}[settings.name]()
