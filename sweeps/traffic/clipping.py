"""A trace within the workload's bounds on lengths."""

import itertools
from dataclasses import replace

from sweeps.datasets.types import Trace
from sweeps.settings import MAX_TOKENS, Workload


def clipped(trace: Trace, workload: Workload) -> Trace:
    """A conversation that outgrows workload.isl_max starts afresh, as an agent's does when it compacts its context."""
    if trace.conversations:  # their text is sent as it is
        return trace
    least, most = workload.isl_min or 1, workload.isl_max or MAX_TOKENS
    inputs = trace.input_tokens.clip(least, most)
    outputs = trace.output_tokens.clip(workload.osl_min or 1, workload.osl_max)
    links, restarts = list(trace.links or ()), 0
    for first, end in itertools.pairwise(trace.starts or ()):
        for row in range(first, end):
            if (step := links[row].extends) is None:
                continue
            base = first + step
            added = trace.input_tokens[row] - trace.input_tokens[base] - trace.output_tokens[base]
            inputs[row] = inputs[base] + outputs[base] + added
            if inputs[row] > most:
                inputs[row], links[row] = min(max(added, least), most), links[row]._replace(extends=None)
                restarts += 1
    notes = [f"{restarts:,} turns would outgrow workload.isl_max={most}, and start a new context."] * bool(restarts)
    for kind, key, before, after in (
        ("prompts", "isl", trace.input_tokens, inputs),
        ("replies", "osl", trace.output_tokens, outputs),
    ):
        for verb, bound, changed in (("lengthened", "min", before < after), ("clipped", "max", before > after)):
            if (count := int(changed.sum())) and (limit := getattr(workload, f"{key}_{bound}")):
                share = f"{count:,} of the trace's {kind} ({count / len(before):.1%})"
                notes += [f"{share} are {verb} to workload.{key}_{bound}={limit}."] * (not (restarts and key == "isl"))
    return replace(trace, input_tokens=inputs, output_tokens=outputs, links=links or None, notes=(*trace.notes, *notes))
