"""Starts and stops the chosen workers' profilers during a point."""

import contextlib
import shutil
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import httpx

from engines.process import Process
from orchestrator.agent.deployment import Deployment
from orchestrator.agent.watch import Watch
from orchestrator.job.profiling import is_chosen, trace_folder
from sweeps.audits.evidence import WARNING, Audit
from sweeps.store.run_folder import RunFolder
from sweeps.telemetry.settings import Profile

START_S = 120
WRITE_S = 1800  # a large model's trace takes minutes
APPEAR_S = {"torch": 20, "nsys": 300}  # a shared file system shows files late, and nsys writes after its reply


class Capture:
    def __init__(self, deployment: Deployment, profile: Profile, folder: RunFolder, headers: dict[str, str]) -> None:
        assert deployment.engine.profile_paths, "preflight checks it"
        self._start_path, self._stop_path = deployment.engine.profile_paths
        self._client, self._profile, self._run, self._headers = deployment.client, profile, folder.path, headers
        self._workers = [worker for worker in deployment.plan.workers if is_chosen(worker, profile)]
        self._failures: dict[str, str] = {}
        self._point_ended = threading.Event()

    @contextlib.contextmanager
    def running(self, watch: Watch) -> Iterator[None]:
        """A profiler that fails is reported, and does not end the sweep."""
        threads = [threading.Thread(target=self._follow, args=(worker,), daemon=True) for worker in self._workers]
        for worker in self._workers:
            folder = trace_folder(self._run, worker)
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted attempt at this point left
            folder.mkdir(parents=True, exist_ok=True)
            if not self._profile.delay_s:  # or a short point could be over before the profiler is on
                watch.call(partial(self._post, worker, self._start_path, START_S))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._point_ended.set()
        for thread in threads:
            watch.call(thread.join)

    def audit(self) -> Audit:
        written = [worker.name for worker in self._workers if worker.name not in self._failures]
        notes = [f"The {self._profile.tool} profiler was on during this point, so its latencies are disturbed."]
        notes += [f"Traces: {', '.join(f'profiles/{name}' for name in written)}."] if written else []
        notes += [f"{name} has no trace: {cause}." for name, cause in self._failures.items()]
        return Audit("profiler", WARNING, " ".join(notes))

    def _follow(self, worker: Process) -> None:
        if self._profile.delay_s and self._point_ended.wait(self._profile.delay_s):
            self._failures[worker.name] = "the point ended within profile.delay_s"
        elif self._profile.delay_s:
            self._post(worker, self._start_path, START_S)
        if worker.name in self._failures:
            return
        self._point_ended.wait(self._profile.duration_s)
        self._post(worker, self._stop_path, WRITE_S)
        folder = trace_folder(self._run, worker)
        if worker.name not in self._failures and not _written(folder, APPEAR_S[self._profile.tool]):
            self._failures[worker.name] = "it wrote no file; see its log"

    def _post(self, worker: Process, path: str, timeout_s: float) -> None:
        try:
            self._client.post(worker.url + path, json={}, headers=self._headers, timeout=timeout_s).raise_for_status()
        except httpx.HTTPStatusError as error:
            self._failures[worker.name] = f"{path} answered HTTP {error.response.status_code}; see its log"
        except httpx.HTTPError as error:
            self._failures[worker.name] = f"{path} got no answer ({type(error).__name__})"


def _written(folder: Path, appear_s: float) -> bool:
    """Waits until the folder has files that have stopped growing: the teardown may be next."""
    began, size = time.monotonic(), 0
    while time.monotonic() - began < (WRITE_S if size else appear_s):
        with contextlib.suppress(OSError):  # a scratch file that was renamed meanwhile
            earlier, size = size, sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            if size and size == earlier:
                return True
        time.sleep(1)
    return bool(size)
