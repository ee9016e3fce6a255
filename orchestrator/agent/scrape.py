"""A process's Prometheus metrics."""

import contextlib
import http.client
import math
from collections.abc import Mapping
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from engines.adapter import Counter

TIMEOUT_S = 10
MAX_PAGE_BYTES = 2**26


def metrics_url(url: str) -> str:
    """People give a worker's base URL as often as that of its metrics."""
    return url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/metrics"


def get(url: str, headers: Mapping[str, str] | None = None) -> str:
    """Raises OSError. Not through httpx: this runs beside the client, and must be brief."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        with contextlib.closing(kind(parts.netloc, timeout=TIMEOUT_S)) as connection:
            connection.request("GET", parts._replace(scheme="", netloc="").geturl(), headers=headers or {})
            reply = connection.getresponse()
            if reply.status != 200:
                raise ConnectionError(f"it answered HTTP {reply.status}")
            return reply.read(MAX_PAGE_BYTES).decode(errors="replace")
    except (http.client.HTTPException, UnicodeError) as error:
        raise ConnectionError(f"it does not speak HTTP ({type(error).__name__})") from None


def fetch_metrics(url: str, headers: Mapping[str, str] | None = None) -> str:
    """Empty if it does not answer."""
    with contextlib.suppress(OSError):
        return get(url, headers)
    return ""


def parse_metrics(*pages: str) -> list[Sample]:
    """None of them if a page is not in the format."""
    try:
        families = [family for page in pages for family in text_string_to_metric_families(page)]
    except (ValueError, IndexError):
        return []
    return [sample for family in families for sample in family.samples if math.isfinite(sample.value)]


def read_counters(samples: list[Sample], counters: Mapping[str, Counter]) -> dict[str, float]:
    """Those of the counters that are among the samples, which are those of all of a worker's nodes."""
    totals = {}
    for name, counter in counters.items():
        largest: dict[object, float] = {}
        for index, sample in enumerate(samples):
            if sample.name == counter.name and counter.labels.items() <= sample.labels.items():
                own = frozenset(label for label in sample.labels.items() if label[0] not in counter.repeated_by)
                key = own if counter.repeated_by else index
                largest[key] = max(sample.value, largest.get(key, -math.inf))
        if largest or (samples and counter.lazy):
            totals[name] = sum(largest.values()) * counter.scale
    return totals


def read_kv_usage(samples: list[Sample], gauge: str | None) -> float | None:
    """Of the fullest rank."""
    return max((sample.value for sample in samples if sample.name == gauge), default=None)
