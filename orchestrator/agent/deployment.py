"""Brings a plan up, and notices when a part of it goes down."""

import contextlib
import itertools
import os
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from engines.process import Process
from engines.proxy.routing import RANKS_HEADER
from engines.topology import Topology
from orchestrator.agent.cluster import Cluster
from orchestrator.agent.provision import provision
from orchestrator.agent.watch import THREADS, Watch
from orchestrator.job.channel import PROBING
from orchestrator.job.job import Job
from orchestrator.job.plan import LOCAL_NODE, Plan
from orchestrator.node.errors import Failed
from orchestrator.node.logs import PORT_TAKEN, TAIL_BYTES, describe_exit, diagnose, find_symptom
from orchestrator.node.node import Node
from sweeps.client.target import Target
from sweeps.store.run_folder import RunFolder, write_json

HEALTH_POLL_S = 0.1
HEALTH_TIMEOUT_S = 2
HANG_SCAN_S = 1
HANG_SCAN_BYTES = 32 * 1024
SELF_REPORT_S = 30
LOG_GRACE_S = 0.3
ATTEMPTS = 3
_ENDED_BADLY = re.compile(r'"error":\s*[{"]|"finish_reason":\s*"(error|abort)"')


class PortLost(Failed):
    """Another program took it between its reservation and the engine's bind."""


def deploy(
    job: Job, folder: RunFolder, target: Target, cluster: Cluster, watch: Watch, terminal_host: str
) -> "Deployment":
    attempt = 0
    while True:
        attempt += 1
        deployment = Deployment(*provision(job, folder, cluster, watch, terminal_host), folder, watch)
        try:
            deployment.bring_up(deployment.addressed(target))
            return deployment
        except BaseException as error:
            deployment.detach()
            if not isinstance(error, PortLost) or attempt == ATTEMPTS:
                raise
            print(f"Starting again on other ports. {error}")
            cluster.close()


def rank_routes(routes: Sequence[dict[str, str]], topology: Topology) -> list[dict[str, str]]:
    """Each pair of DP ranks shakes hands on its first request. None if no worker has several."""
    pairs = [",".join(map(str, ranks)) for ranks in itertools.product(*(range(r.dp) for r in topology.roles.values()))]
    return [route | {RANKS_HEADER: ranks} for ranks in pairs for route in routes] if len(pairs) > 1 else []


class Deployment:
    def __init__(self, job: Job, plan: Plan, nodes: dict[str, Node], folder: RunFolder, watch: Watch) -> None:
        assert job.engine
        self.plan, self.engine = plan, job.engine
        self.routes = tuple(job.engine.probe_routes(job.workers))
        self._startup_timeout_s = job.startup_timeout_s
        self.pids: dict[str, int] = {}
        self._launcher, self._nodes, self._folder, self._watch = job.config.launcher, nodes, folder, watch
        self._processes = {process.name: process for process in plan.processes}
        self._states = watch.progress.states = dict.fromkeys(self._processes, "waiting")
        # Cluster traffic never goes through http_proxy, and is never TLS.
        self.client = httpx.Client(trust_env=False, verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        watch.checks.append(self._check_processes)

    def addressed(self, target: Target) -> Target:
        return replace(target, url=self.plan.router.url, more_urls=tuple(r.url for r in self.plan.routers[1:]))

    def bring_up(self, target: Target) -> None:
        """Ready means that a real request has passed through every worker: /health runs no token."""
        timeout_s = self._startup_timeout_s
        deadline, scanned_at = time.monotonic() + timeout_s, time.monotonic()
        while unready := [process for process in self.plan.processes if self._states[process.name] != "healthy"]:
            for process in unready:
                self._start_if_due(process)
            started = [process for process in unready if process.name in self.pids]
            for process, healthy in zip(started, self._watch.map(self._is_healthy, started), strict=True):
                self._states[process.name] = "healthy" if healthy else "starting"
            if time.monotonic() - scanned_at > HANG_SCAN_S:
                scanned_at = time.monotonic()
                self._scan_for_hangs(started)
            loading = [name for name, state in self._states.items() if state == "starting"]
            if loading and time.monotonic() > deadline:
                limit = f"launcher.startup_timeout_s={timeout_s:g}"
                raise self._failure(loading[0], f"was not healthy within {limit}; raise it if it is still loading")
            self._watch.sleep(HEALTH_POLL_S if loading else 0)
        self._watch.enter(PROBING)
        reports = self._self_reports(target)
        self._compare_roles(reports)
        by_rank = [
            self.engine.addressed(route, reports) for route in rank_routes(self.routes, self.engine.serving.topology)
        ]
        self.routes = tuple(self.engine.addressed(route, reports) for route in self.routes)
        self.probe(target, max(1, deadline - time.monotonic()))
        if by_rank:
            self._watch.enter(PROBING, f"Warming up {len(by_rank):,} routes between DP ranks")
            self._probe(self._entry(target), by_rank, max(1, deadline - time.monotonic()), at_once=THREADS)
        for process in self.plan.processes:
            self._states[process.name] = "ready"
            if process.url:
                self._nodes[process.node].watch_health(process)

    def probe(self, target: Target, timeout_s: float) -> None:
        """Raises Failed, naming the worker, unless a request gets through every route."""
        entry = self._entry(target)
        self._probe(entry, self.routes, timeout_s)
        for url in (url for url in (target.url, *target.more_urls) if url != entry.url):
            self._probe(replace(target, url=url), [{}], timeout_s)

    def share_with(self, folder: RunFolder) -> None:
        """For a later run that is measured on this deployment."""
        write_json(folder.plan_file, self.plan.to_json(self.pids))
        first = self._folder.info()
        folder.update(
            **{key: first[key] for key in ("hosts", "hardware", "memlock_bytes", "versions")},
            warnings=list(dict.fromkeys([*folder.info()["warnings"], *first["warnings"]])),
            deployment_of=os.path.relpath(self._folder.path, folder.path),
        )

    def detach(self) -> None:
        """From here on its processes may end."""
        with contextlib.suppress(ValueError):
            self._watch.checks.remove(self._check_processes)

    def cpu_s(self, processes: Sequence[Process]) -> dict[str, float]:
        """How much CPU time each has used so far."""
        seconds: dict[str, float] = {}
        for name, node in self._nodes.items():
            if pids := {process.name: self.pids[process.name] for process in processes if process.node == name}:
                seconds |= node.cpu_s(pids)
        return seconds

    def gpu_samples(self) -> dict[str, list[dict[str, Any]]]:
        samples: dict[str, list[dict[str, Any]]] = {}
        for name, node in self._nodes.items():
            samples |= node.gpu_samples({p.name: p.gpus for p in self.plan.processes if p.node == name and p.gpus})
        return samples

    def log_counters(self, process: Process) -> dict[str, float]:
        patterns = dict(self.engine.log_counters)
        return self._nodes[process.node].count_in_log(self._folder.log_file(process.name), patterns) if patterns else {}

    def _start_if_due(self, process: Process) -> None:
        if self._states[process.name] == "waiting" and all(self._states[n] == "healthy" for n in process.waits_for):
            if taken := self._nodes[process.node].start(process, self._folder.log_file(process.name)):
                chosen = taken == self._launcher.port
                fix = "choose another launcher.port." if chosen else PORT_TAKEN.fix
                cause = f"Port {taken} on {process.node}, for {process.name}, is in use.\n  Fix: {fix}"
                raise Failed(cause) if chosen else PortLost(cause)
            self._states[process.name] = "starting"

    def _is_healthy(self, process: Process) -> bool:
        if not process.url:
            return True
        try:
            reply = self.client.get(process.url + process.health_path, timeout=HEALTH_TIMEOUT_S)
            return reply.status_code == 200 and self.engine.is_ready(process, reply.text)
        except httpx.HTTPError:
            return False

    def _scan_for_hangs(self, processes: list[Process]) -> None:
        hangs = [symptom for symptom in self.engine.symptoms if symptom.hangs]
        for process in processes if hangs else ():
            if find_symptom(self._tail(process.name, HANG_SCAN_BYTES), hangs):
                raise self._failure(process.name, "cannot become ready")

    def _self_reports(self, target: Target) -> dict[str, str]:
        """By worker; empty where one gives none."""
        path, workers = self.engine.self_report_path, self.plan.workers

        def ask(worker: Process) -> str:
            with contextlib.suppress(httpx.HTTPError):
                reply = self.client.get(f"{worker.url}{path}", headers=target.headers, timeout=SELF_REPORT_S)
                return reply.raise_for_status().text
            print(f"{worker.name} does not report its settings.")
            return ""

        return (
            dict(zip((worker.name for worker in workers), self._watch.map(ask, workers), strict=True)) if path else {}
        )

    def _compare_roles(self, reports: dict[str, str]) -> None:
        """An engine may have overridden a setting, and mismatched roles can give garbage with no error."""
        if not self.engine.serving.topology.disaggregated or self.engine.serving.engine.ignore_role_rules:
            return
        first_seen: dict[str, tuple[str, str]] = {}
        for worker, report in reports.items():
            for key, value in self.engine.must_agree(report).items() if report else ():
                other, expected = first_seen.setdefault(key, (worker, value))
                if value != expected:
                    raise Failed(
                        f"{key}: {other} runs with {expected} and {worker} with {value}, and they must be equal.\n"
                        "  Fix: set it for both roles; or launch anyway with engine.ignore_role_rules=true."
                    )

    def _entry(self, target: Target) -> Target:
        return replace(target, url=self._processes[self.engine.probe_entry].url)

    def _probe(self, target: Target, routes: Sequence[dict[str, str]], timeout_s: float, at_once: int = 1) -> None:
        """One at a time, a router that cannot be told a route takes them in turn."""
        for start in range(0, len(routes), at_once):
            batch = routes[start : start + at_once]
            for route, fault in zip(batch, self._watch.map(partial(self._try, target, timeout_s), batch), strict=True):
                if fault is not None:
                    raise self._blame(route, fault)

    def _try(self, target: Target, timeout_s: float, route: dict[str, str]) -> str | None:
        """What went wrong, if anything."""
        prompt = f"{secrets.token_hex(4)} Are you ready?"  # one that decode has cached may skip the transfer
        body = {"model": target.model, "prompt": prompt, "max_tokens": 2, "temperature": 0}
        try:
            url, headers = f"{target.url}/v1/completions", target.headers | route
            response = self.client.post(url, json=body, headers=headers, timeout=timeout_s)
        except httpx.TimeoutException:
            return f"no answer within {timeout_s:.0f} s"
        except httpx.HTTPError as error:
            return str(error)
        if response.status_code == 200 and not _ENDED_BADLY.search(response.text):
            return None
        return f"HTTP {response.status_code}: {response.text[:300]}"

    def _blame(self, route: dict[str, str], outcome: str) -> Failed:
        self._watch.sleep(LOG_GRACE_S)  # if a worker died of it, that is the better explanation
        path = [name for value in route.values() for name in value.split(",") if name in self._states] or ["router"]
        healthy = self._watch.map(self._is_healthy, [self._processes[name] for name in path])
        suspects = [name for name, well in zip(path, healthy, strict=True) if name in outcome or not well]
        return self._failure(
            [*suspects, path[-1]][0], f"failed a test request through {' and '.join(path)} ({outcome})"
        )

    def _check_processes(self) -> None:
        reports, known = {name: node.report() for name, node in self._nodes.items()}, len(self.pids)
        for report in reports.values():
            self.pids |= report.pids
        if len(self.pids) > known:
            write_json(self._folder.plan_file, self.plan.to_json(self.pids))
        for node, report in reports.items():
            if report.supervisor_exit is not None:
                raise Failed(f"The node agent's supervisor on {node} {describe_exit(report.supervisor_exit)}.")
            for name, status in report.exits.items():
                raise self._failure(name, describe_exit(status, self._tail(name, HANG_SCAN_BYTES)))
        # A router's health may follow a worker's, and workers come first in a plan.
        if stalls := {name: how for report in reports.values() for name, how in report.stalls.items()}:
            name = next(name for name in self._processes if name in stalls)
            limit = f"launcher.stall_timeout_s={self._launcher.stall_timeout_s:g}"
            raise self._failure(name, f"stalled: {stalls[name]} for {limit}")

    def _tail(self, name: str, size: int) -> list[str]:
        return self._nodes[self._processes[name].node].tail(self._folder.log_file(name), size)

    def _failure(self, name: str, what: str) -> Failed:
        starting, self._states[name] = self._states[name] != "ready", "failed"
        lines, node = self._tail(name, TAIL_BYTES), self._processes[name].node
        where = "" if node == LOCAL_NODE else f" on {node}"
        kind = PortLost if starting and find_symptom(lines, [PORT_TAKEN]) else Failed
        return kind(diagnose(f"{name}{where} {what}.", lines, self._folder.log_file(name), self.engine.symptoms))
