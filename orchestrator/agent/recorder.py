"""What is recorded on the workers' side while a point is measured: their telemetry, and perhaps a profile."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.agent.deployment import Deployment
from orchestrator.agent.profiler import Capture
from orchestrator.agent.sampler import Sampler
from orchestrator.agent.watch import Watch
from orchestrator.config.schema import Config
from sweeps.audits.evidence import Audit
from sweeps.audits.verdict import verdict
from sweeps.store.results import Point
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import save_telemetry


class Recorder:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._profiled: dict[int, Audit] = {}

    @contextlib.contextmanager
    def recording(self, point: int, deployment: Deployment, watch: Watch, headers: dict[str, str]) -> Iterator[None]:
        profile, capture = self._config.profile, None
        if profile.workers and profile.point == point:
            capture = Capture(deployment, profile, self._folder, headers)
        with capture.running(watch) if capture else contextlib.nullcontext():
            with Sampler(deployment, self._config.telemetry.interval_s) as sampler:
                yield
            save_telemetry(self._folder, point, sampler.readings())
        if capture:
            self._profiled[point] = capture.audit()

    def flagged(self, point: Point) -> Point:
        """With the profiler's audit, if one ran during it."""
        if not (audit := self._profiled.get(point.figures["point"])):
            return point
        audits = [*point.audits, audit]
        return replace(point, figures=point.figures | verdict(audits), audits=audits)
