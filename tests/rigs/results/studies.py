"""Whole run folders with made-up latencies, counters and telemetry, whose answer a test knows beforehand."""

import json
from dataclasses import asdict

import numpy as np

from engines.topology import ROLES, parse_name
from sweeps.audits.evidence import Audit
from sweeps.audits.verdict import verdict
from sweeps.client.phase import Phase
from sweeps.settings import Level
from sweeps.stats.figures import point_figures
from sweeps.store.results import Point, ResultWriter
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import Reading, save_telemetry
from tests.rigs.command import ROOT
from tests.rigs.results.points import SLO, requests_with

FAST, SLOW = 40, 4000
"""TTFTs on either side of the SLO."""


def study(path, topology, ttft_ms_by_rate, requests=200, error=None, samples=8, seed=0, settings=None, **info):
    """An open loop with a GPU for each worker. With an error, one request in ten of the last point fails with it."""
    recorded = json.loads((ROOT / "tests/data/run_format_1/run.json").read_text())
    config, sizes = recorded["config"] | {"slo": asdict(SLO)}, parse_name(topology)
    for role in ROLES:
        config["topology"][role]["workers"] = sizes.get(role, {}).get("workers", 0)
    for key, value in (settings or {}).items():
        *groups, name = key.split(".")
        node = config
        for group in groups:
            node = node.setdefault(group, {})
        node[name] = value
    workers = [(role, f"{role}-{i}") for role in ROLES for i in range(config["topology"][role]["workers"])]
    info = recorded | {"topology": topology, "gpus": len(workers), "config": config} | info
    folder = RunFolder.create(path, "", info | {"status": "running"})
    writer, random = ResultWriter(folder), np.random.default_rng(seed)
    for index, (rate, typical_ms) in enumerate(ttft_ms_by_rate.items()):
        ttft_ms, failing = (
            typical_ms * random.uniform(0.95, 1.05, requests),
            error and index == len(ttft_ms_by_rate) - 1,
        )
        ttft_ms[::10] *= np.nan if failing else 1
        table = requests_with(ttft_ms, Level(rate=rate), index).assign(input_tokens=64)
        if failing:
            table.loc[table.error.notna(), "error"] = [error.format(n) for n in range(table.error.count())]
        figures = point_figures(index, Level(rate=rate), Phase(None, requests, 60), table, None, info["gpus"], SLO)
        audits = [
            Audit("errors", "failed", f"The most common cause: {error}") if failing else Audit("errors", "passed")
        ]
        times = np.linspace(0, figures["duration_s"], samples)
        metrics = ("waiting", "running", "kv_usage")
        readings = [
            Reading(t, name, role, m, random.uniform(0, 0.5)) for role, name in workers for m in metrics for t in times
        ]
        save_telemetry(folder, index, readings)
        writer.add(Point(figures | verdict(audits), audits, _counters(workers, requests, typical_ms)), [table])
    folder.update(status=info["status"])
    return folder


def limited(path, topology, rate, **more):
    """A run that meets the SLO up to this rate, and misses it just above."""
    return study(path, topology, {6: FAST, rate: FAST, round(rate * 1.02, 2): SLOW}, **{"samples": 2} | more)


def _counters(workers, requests, ttft_ms):
    """A prompt takes 30 ms, and the rest of TTFT is its wait for that."""
    counters = {}
    for role, name in workers:
        count = requests / sum(role == each for each, _ in workers)
        queue_ms, prefill_ms = (0, 5) if role == "decode" else (max(0, ttft_ms - 35), 30)
        timers = {"queue_s": queue_ms * count / 1000, "prefill_s": prefill_ms * count / 1000}
        counters.setdefault(role, {})[name] = timers | dict.fromkeys(
            ("requests", "queue_count", "prefill_count"), count
        )
    return counters
