"""From what a worker's counters and gauges said at each moment to the metrics of its timeline."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

from sweeps.store.telemetry_file import Reading

Moment = tuple[float, Mapping[str, float]]
"""A time, and values by name."""

_RATES = {
    "output_tok_s": ("tokens_generated", 1),
    "prompt_tok_s": ("tokens_computed", 1),
    "transfer_gb_s": ("bytes_transferred", 1e-9),
    "preemptions_s": ("preemptions", 1),
    "cpu_cores": ("cpu_s", 1),
}
COUNTERS = frozenset({"transfers", "transfer_s", *(counter for counter, _ in _RATES.values())})
"""Those that a timeline draws on. Any other value is a gauge, and is kept as it is."""


def timeline(worker: str, role: str, moments: Iterable[Moment]) -> Iterator[Reading]:
    """A rate is that of the interval which ends at its time."""
    moments = [(time_s, _with_whole_queue(values)) for time_s, values in moments]
    for time_s, values in moments:
        yield from (Reading(time_s, worker, role, name, values[name]) for name in values if name not in COUNTERS)
    for (start_s, before), (time_s, after) in pairwise(moments):
        # A counter that fell belongs to a process that was restarted.
        grown = {name: after[name] - before[name] for name in before if after.get(name, -1) >= before[name]}
        for metric, (counter, scale) in _RATES.items():
            if counter in grown and time_s > start_s:
                yield Reading(time_s, worker, role, metric, scale * grown[counter] / (time_s - start_s))
        if grown.get("transfers") and "transfer_s" in grown:
            yield Reading(time_s, worker, role, "transfer_ms", 1000 * grown["transfer_s"] / grown["transfers"])


def _with_whole_queue(values: Mapping[str, float]) -> Mapping[str, float]:
    """An engine that has a queue for each stage calls only the last one waiting."""
    earlier = [values[name] for name in ("waiting_for_kv", "transferring") if name in values]
    if not earlier or "waiting_for_batch" in values or "waiting" not in values:
        return values
    return {**values, "waiting_for_batch": values["waiting"], "waiting": values["waiting"] + sum(earlier)}
