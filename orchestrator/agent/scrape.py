"""A process's Prometheus metrics."""

import contextlib
import http.client
import math
from collections.abc import Mapping
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from engines.adapter import Counter, Engine
from engines.process import Process

TIMEOUT_S = 10


def fetch_metrics(process: Process) -> str:
    """Empty if it does not answer. Not through httpx: this runs beside the client, and must be brief."""
    connection = http.client.HTTPConnection(urlsplit(process.url).netloc, timeout=TIMEOUT_S)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/metrics")
        reply = connection.getresponse()
        if reply.status == 200:
            return reply.read().decode(errors="replace")
    return ""


def parse_metrics(text: str) -> list[Sample]:
    """None of them if the text is not in the format."""
    try:
        return [s for family in text_string_to_metric_families(text) for s in family.samples if math.isfinite(s.value)]
    except ValueError:
        return []


def read_counters(samples: list[Sample], counters: Mapping[str, Counter]) -> dict[str, float]:
    """Those of the counters that are among the samples."""
    found = {
        name: [s.value for s in samples if s.name == counter.name and counter.labels.items() <= s.labels.items()]
        for name, counter in counters.items()
    }
    return {
        name: sum(values) * counters[name].scale
        for name, values in found.items()
        if values or (samples and counters[name].lazy)
    }


def read_kv_usage(samples: list[Sample], engine: Engine) -> float | None:
    """Of the fullest rank."""
    return max((sample.value for sample in samples if sample.name == engine.kv_usage), default=None)
