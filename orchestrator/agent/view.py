"""What can be seen of a deployment's workers: of one that this agent launched, or of anyone's by their metrics."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import harmonic_mean
from typing import Any

from engines.memory import block_size
from engines.observation import Series, engine_of, forced_acceptance, series_of, untransferred_url
from orchestrator.agent.deployment import Deployment
from orchestrator.agent.scrape import fetch_metrics, metrics_url, parse_metrics
from orchestrator.job.job import Job
from orchestrator.job.plan import Plan, worker_name
from sweeps.audits.evidence import Link


@dataclass(frozen=True)
class Source:
    """A worker, or a router that times itself."""

    name: str
    role: str
    metrics_urls: list[str]
    """One for each node that counts its own ranks."""
    flush_url: str | None = None


@dataclass(frozen=True)
class View:
    sources: list[Source] = field(default_factory=list)
    series: Series = field(default_factory=Series)
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of the sweep's Subject."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """For its metrics."""

    # These ask the nodes, so they know only of processes that pdrun started.
    cpu_s: Callable[[], dict[str, dict[str, float]]] = dict
    """By kind (router, simulator) and process."""
    gpu_samples: Callable[[], dict[str, list[dict[str, Any]]]] = dict
    """By process."""
    log_counters: Callable[[], dict[str, dict[str, float]]] = dict
    """By worker."""

    @property
    def workers(self) -> list[Source]:
        return [source for source in self.sources if source.role != "router"]

    def pages(self, source: Source) -> list[str]:
        """None unless each of its nodes answers: a part of a worker's counts would pass for the whole."""
        pages = [fetch_metrics(url, self.headers) for url in source.metrics_urls]
        return pages if all(pages) else []


def launched_view(job: Job, deployment: Deployment) -> View:
    plan, engine = deployment.plan, deployment.engine
    sources = [
        Source(
            *(worker.name, worker.role, [f"{share.url}/metrics" for share in plan.shares(worker)]),
            flush_url=engine.flush_path and worker.url + engine.flush_path,
        )
        for worker in plan.workers
    ]
    sources += [Source(proxy.name, "router", [f"{proxy.url}/metrics"]) for proxy in plan.routers if proxy.on_host]
    timed = {"router": plan.routers} | ({"simulator": plan.workers} if engine.simulated else {})
    return View(
        *(sources, Series(engine.counters, engine.gauges, engine.kv_usage), _facts(job, deployment)),
        cpu_s=lambda: {kind: deployment.cpu_s(processes) for kind, processes in timed.items()},
        # A simulated worker's GPUs are only numbers, and the real ones of that number do someone else's work.
        gpu_samples=dict if engine.simulated else deployment.gpu_samples,
        log_counters=lambda: {worker.name: deployment.log_counters(worker) for worker in plan.workers},
    )


def view_by_urls(urls: Mapping[str, list[str]], router_url: str) -> View:
    """urls are by role, each a worker's. Those of a worker's nodes are joined by spaces."""
    if not urls:
        return View()
    sources = [
        Source(f"{role}-{number}", role, [metrics_url(url) for url in worker.split()])
        for role, workers in urls.items()
        for number, worker in enumerate(workers)
    ]
    pages = (fetch_metrics(source.metrics_urls[0]) for source in sources)
    engine = next(filter(None, (engine_of(parse_metrics(page)) for page in pages)), None)
    facts = {"attached": True, "prefill_url": untransferred_url(engine or "", None, router_url)}
    return View(sources, series_of(engine) if engine else Series(), facts)


def _facts(job: Job, deployment: Deployment) -> dict[str, Any]:
    config, plan, engine = job.config, deployment.plan, deployment.engine
    roles = config.topology.roles
    reader_name, reader = next(iter(roles.items()))
    graphs = {name: engine.graph_batch(name) for name in roles if name != "prefill" and not engine.simulated}
    devices: dict[str, tuple[str, ...]] = {worker.name: () for worker in plan.workers}
    for process in (process for process in plan.processes if worker_name(process) in devices):
        own = [f"GPU {gpu} of {process.node}" for gpu in process.gpus] or [f"the CPU of {process.node}"]
        devices[worker_name(process)] = tuple(dict.fromkeys((*devices[worker_name(process)], *own)))
    first_reader = next(worker for worker in plan.workers if worker.role == reader_name)
    return {
        "supervised": True,
        "devices": devices,
        "on_cpu": config.hardware.is_cpu,
        # Only the warm-up's own proxy heeds them, and the probe must test the router that is measured.
        "routes": deployment.routes if engine.probe_entry == "router" else tuple({} for _ in deployment.routes),
        "router_cores": _cores() if engine.threaded_router else 1,
        "real_model": not job.simulated and not config.model.dummy_weights,
        "block_size": block_size(config.hardware, reader),
        "prefix_caching": reader.prefix_caching,
        "prefix_caches": reader.workers * reader.dp,
        "link": None if engine.simulated else expected_link(job, plan),
        "graph_batches": {name: batch * roles[name].dp for name, batch in graphs.items() if batch},
        "forced_acceptance": forced_acceptance(plan.processes),
        "prefill_url": untransferred_url(
            config.engine.backend or config.engine.name,
            None if config.engine.backend else first_reader.url,  # under Dynamo a worker has no API of its own
            plan.router.url,
        ),
    }


def expected_link(job: Job, plan: Plan) -> Link | None:
    hardware, topology = job.config.hardware, job.config.topology
    if not topology.disaggregated or not hardware.link_gb_s or not hardware.network_gb_s:
        return None
    pairs = itertools.product(_nodes_of(plan, "prefill"), _nodes_of(plan, "decode"))
    within = [len(prefill | decode) == 1 for prefill, decode in pairs]
    return Link(
        harmonic_mean([hardware.link_gb_s if near else hardware.network_gb_s for near in within]),
        "within a node" if all(within) else "within and between nodes" if any(within) else "between nodes",
        {name: role.tp for name, role in topology.roles.items()},
        {name: role.workers * role.gpus_per_worker for name, role in topology.roles.items()},
    )


def _nodes_of(plan: Plan, role: str) -> Iterable[set[str]]:
    nodes: dict[str, set[str]] = {}
    for process in plan.processes:
        if process.role == role:
            nodes.setdefault(worker_name(process), set()).add(process.node)
    return nodes.values()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
