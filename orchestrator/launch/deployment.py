"""Brings a plan up, and notices when a part of it goes down."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import httpx
import psutil

from engines.adapter import Engine
from engines.process import Process
from orchestrator.launch.channel import PROBING
from orchestrator.launch.diagnosis import count_in_log, describe_exit, diagnose, find_symptom, tail
from orchestrator.launch.keeper import Keeper
from orchestrator.launch.watch import Failed, Watch
from orchestrator.plan import Plan
from sweeps.client.target import Target
from sweeps.run_folder import RunFolder, write_json

HEALTH_POLL_S = 0.1
HEALTH_TIMEOUT_S = 2
HANG_SCAN_BYTES = 32 * 1024
LOG_GRACE_S = 0.3


class Deployment:
    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        routes: tuple[dict[str, str], ...],
        folder: RunFolder,
        keeper: Keeper,
        watch: Watch,
    ) -> None:
        self.plan, self.engine, self.routes, self.pids = plan, engine, routes, keeper.pids
        self._folder, self._keeper, self._watch = folder, keeper, watch
        self._states = watch.progress.states
        self._states |= {process.name: "waiting" for process in plan.processes}
        # Cluster traffic never goes through http_proxy, and is never TLS.
        self.client = httpx.Client(trust_env=False, verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        watch.checks.append(self._check_exits)

    def bring_up(self, target: Target, timeout_s: float) -> None:
        """Ready means that a real request has passed through every worker: /health runs no token."""
        deadline = time.monotonic() + timeout_s
        limit = f"launcher.startup_timeout_s={timeout_s:g}"
        while unready := [process for process in self.plan.processes if self._states[process.name] != "healthy"]:
            if time.monotonic() > deadline:
                raise self._failure(unready[0].name, f"was not healthy within {limit}; raise it if it is still loading")
            for process in unready:
                self._advance(process)
            self._watch.sleep(HEALTH_POLL_S)
        self._watch.enter(PROBING)
        self.probe(target, max(1, deadline - time.monotonic()))
        self._states |= dict.fromkeys(self._states, "ready")

    def probe(self, target: Target, timeout_s: float) -> None:
        """Raises Failed, naming the worker, unless a request gets through every route."""
        entry = next(process for process in self.plan.processes if process.name == self.engine.probe_entry)
        for headers in self.routes:
            self._probe(replace(target, url=entry.url), headers, timeout_s)
        if entry.url != target.url:
            self._probe(target, {}, timeout_s)

    def cpu_s(self, processes: Sequence[Process]) -> dict[str, float]:
        """How much CPU time each has used so far."""
        seconds = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                seconds[process.name] = sum(psutil.Process(self.pids[process.name]).cpu_times()[:2])
        return seconds

    def log_counters(self, process: Process) -> dict[str, float]:
        return count_in_log(self._folder.log_file(process.name), self.engine.log_counters)

    def _advance(self, process: Process) -> None:
        log = self._folder.log_file(process.name)
        if self._states[process.name] == "waiting":
            if all(self._states[name] == "healthy" for name in process.waits_for):
                self._keeper.start(process, log)
                self._states[process.name] = "starting"
        elif process.name in self.pids and self._watch.call(partial(self._is_healthy, process)):
            self._states[process.name] = "healthy"
        elif find_symptom(tail(log, HANG_SCAN_BYTES), [symptom for symptom in self.engine.symptoms if symptom.hangs]):
            raise self._failure(process.name, "cannot become ready")

    def _is_healthy(self, process: Process) -> bool:
        if not process.url:
            return True
        try:
            reply = self.client.get(process.url + process.health_path, timeout=HEALTH_TIMEOUT_S)
            return reply.status_code == 200 and self.engine.is_ready(process, reply.text)
        except httpx.HTTPError:
            return False

    def _probe(self, target: Target, route: dict[str, str], timeout_s: float) -> None:
        body = {"model": target.model, "prompt": "Are you ready?", "max_tokens": 2, "temperature": 0}
        post = partial(
            self.client.post,
            f"{target.url}/v1/completions",
            json=body,
            headers=target.headers | route,
            timeout=timeout_s,
        )
        try:
            response = self._watch.call(post)
            if response.status_code == 200:
                return
            outcome = f"HTTP {response.status_code}: {response.text[:300]}"
        except httpx.TimeoutException:
            outcome = f"no answer within {timeout_s:.0f} s"
        except httpx.HTTPError as error:
            outcome = str(error)
        self._watch.sleep(LOG_GRACE_S)  # if a worker died of it, that is the better explanation
        path = [name for value in route.values() for name in value.split(",") if name in self._states] or ["router"]
        processes = {process.name: process for process in self.plan.processes}
        culprit = next(
            (
                name
                for name in path
                if name in outcome or not self._watch.call(partial(self._is_healthy, processes[name]))
            ),
            path[-1],
        )
        raise self._failure(culprit, f"failed a test request through {' and '.join(path)} ({outcome})")

    def _check_exits(self) -> None:
        known = len(self.pids)
        self._keeper.poll()
        if len(self.pids) > known:
            write_json(self._folder.plan_file, self.plan.to_json(self.pids))
        for name, status in self._keeper.exits.items():
            raise self._failure(name, describe_exit(status))

    def _failure(self, name: str, what: str) -> Failed:
        self._states[name] = "failed"
        return Failed(diagnose(f"{name} {what}.", self._folder.log_file(name), self.engine.symptoms))
