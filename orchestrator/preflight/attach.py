"""Fills a config in with what a running deployment is: from its `pdrun serve` folder, or from its workers' metrics."""

import contextlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from engines.adapter import EngineSettings
from engines.problems import BadInput, Problem, refuse_if_any
from engines.process import API_KEY_ENV
from engines.topology import ROLES, Role, Topology
from orchestrator.config.schema import Config, saved_config
from orchestrator.facts.endpoint import request_headers
from sweeps.store.run_folder import RunFolder

THREADS = 32


def attach(config: Config) -> Config:
    """Its endpoint is then a URL. A dry run asks no server."""
    telemetry = config.telemetry
    if _is_folder(config.endpoint):
        config = replace(config, endpoint="", telemetry=replace(telemetry, folder=config.endpoint))
    elif not telemetry.attached:
        return config
    refuse_if_any(_problems(config))
    return _by_folder(config) if config.telemetry.folder else _by_urls(config)


def served_kind(endpoint: str | None) -> tuple[bool, bool]:
    """Whether that folder's deployment is on a CPU, and whether it is simulated: for the default sweep."""
    if _is_folder(endpoint):
        with contextlib.suppress(BadInput, KeyError, TypeError):  # attach says what is wrong with it
            info = RunFolder(Path(endpoint or "")).info()
            return info["config"]["hardware"]["kind"] == "cpu", info["source"] == "simulated"
    return False, False


def _is_folder(endpoint: str | None) -> bool:
    """Or is meant as one: it is there, or has nothing of a URL."""
    return bool(endpoint and (os.path.lexists(endpoint) or not re.search("[:@?]", endpoint)))


def _problems(config: Config) -> Iterator[Problem]:
    urls, folder = config.telemetry.urls.by_role, config.telemetry.folder
    if config.endpoint is None:
        fix = "add endpoint=URL, its router's; a deployment that pdrun launches needs neither."
        yield Problem(f"telemetry.{'folder' if folder else 'urls'}", "it is for a deployment that already runs.", fix)
    elif urls and folder:
        yield Problem("telemetry.urls", f"{folder} already tells where its workers are.", "remove it.")
    elif urls and list(urls) not in (["prefill", "decode"], ["agg"]):
        cause = f"it names {' and '.join(urls)} workers."
        yield Problem("telemetry.urls", cause, "give both prefill and decode, or only agg.")
    seen = set()
    for role, workers in urls.items():
        for url in (url for worker in workers for url in worker.split() or [""]):
            key = f"telemetry.urls.{role}"
            if "@" in url:
                yield Problem(key, "a URL with a password would be written to the run folder.", "forward its port.")
            elif not _is_url(url):
                yield Problem(
                    key, f"'{url}' is not an http or https URL.", "write it like http://10.0.0.5:8000/metrics."
                )
            elif (worker := re.sub(r"(/metrics)?/*$", "", url, count=1)) in seen:
                yield Problem(key, f"{url} is given twice.", "give each worker's own address, and not its service's.")
            else:
                seen.add(worker)


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0)
    except ValueError:
        return False


def _by_folder(config: Config) -> Config:
    from orchestrator.agent.served import Served

    served = Served.read(config.telemetry.folder or "")
    theirs = saved_config(served.folder, served.info)
    if not config.dry_run:
        unset = any(variable not in os.environ for variable in config.workload.header_env.values())
        served.view({} if unset else request_headers(config.workload, API_KEY_ENV)[0])
    # Nothing that names code to run, or may hold a secret, is taken from another run's folder.
    labels = {key: getattr(theirs.engine, key) for key in ("name", "router", "routing", "transfer", "backend")}
    roles = {name: replace(getattr(theirs.topology, name), env={}) for name in ROLES}
    return replace(
        config,
        endpoint=config.endpoint or served.url,
        telemetry=replace(config.telemetry, folder=str(served.folder.path)),
        topology=replace(theirs.topology, **roles),
        model=replace(theirs.model, path=served.model),
        hardware=theirs.hardware,
        engine=EngineSettings(**labels, flush_cache=config.engine.flush_cache),
        gpus=None if theirs.hardware.is_cpu else theirs.topology.gpus,
    )


def _by_urls(config: Config) -> Config:
    """The user's topology stands if it has as many workers, since it may tell their sizes."""
    urls, topology, engine = config.telemetry.urls.by_role, config.topology, "endpoint"
    if {name: role.workers for name, role in topology.roles.items()} != {name: len(own) for name, own in urls.items()}:
        topology = Topology(None, **{name: Role(workers=len(own)) for name, own in urls.items()})
    if not config.dry_run:
        workers = [(name, worker) for name, own in urls.items() for worker in own]
        with ThreadPoolExecutor(THREADS) as pool:
            found = list(pool.map(lambda worker: _recognise(*worker), workers))
        engine, ranks = found[0][0], {name: dp for (name, _), (_, dp) in zip(workers, found, strict=True)}
        if len(engines := sorted({name for name, _ in found})) > 1:
            cause = f"these are the metrics of several engines: {' and '.join(engines)}."
            raise BadInput(Problem("telemetry.urls", cause, "give the workers of one deployment."))
        sized: dict[str, Any] = {
            name: replace(role, dp=max(role.dp, ranks[name])) for name, role in topology.roles.items()
        }
        topology = replace(topology, **sized)
    return replace(config, topology=topology, engine=EngineSettings(engine, router=None))


def _recognise(role: str, worker: str) -> tuple[str, int]:
    """Its engine, and its number of DP ranks."""
    from engines.observation import KNOWN_ENGINES, dp_ranks, engine_of
    from orchestrator.agent.scrape import get, metrics_url, parse_metrics

    key, pages = f"telemetry.urls.{role}", []
    for url in map(metrics_url, worker.split()):
        try:
            pages.append(get(url))
        except OSError as error:
            fix = "correct the URL, forward its port, or turn the engine's metrics on (SGLang: --enable-metrics)."
            raise BadInput(Problem(key, f"cannot read {url}: {error}.", fix)) from None
    if (engine := engine_of(samples := parse_metrics(*pages))) is None:
        cause = f"{worker} has none of the metrics of {', '.join(KNOWN_ENGINES)}."
        raise BadInput(Problem(key, cause, "give the worker's own metrics URL, and not the router's."))
    return engine, dp_ranks(samples)
