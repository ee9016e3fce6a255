"""A whole sweep, predicted into a run folder."""

from collections.abc import Iterator
from contextlib import closing

from engines.adapter import Serving
from engines.sim.cost_constants import cost_engine
from sweeps.audits import requests
from sweeps.audits.evidence import Audit, Evidence, Subject
from sweeps.audits.verdict import verdict
from sweeps.client.records import Recording
from sweeps.client.target import Target
from sweeps.prediction.bands import Band, error_band
from sweeps.prediction.cluster import ClusterSpec
from sweeps.prediction.limits import within_limits
from sweeps.prediction.point import Prediction, predict_point
from sweeps.search.next_level import next_level
from sweeps.settings import Level, Load, Slo
from sweeps.stats.error_bands import widened
from sweeps.store.results import Point, ResultWriter
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import save_telemetry
from sweeps.telemetry.figures import counter_figures
from sweeps.traffic.material import Material

AUDITS = (requests.errors, requests.load)
"""The others look for what only a real server or client can do wrong."""


def predict_sweep(
    folder: RunFolder, serving: Serving, material: Material, load: Load, slo: Slo, sample_s: float
) -> Iterator[tuple[Level, Band]]:
    """Yields as each point is saved. It continues a folder that has points."""
    cluster_spec, results = ClusterSpec.of(serving), ResultWriter(folder)
    elapsed_s, load = results.elapsed_s, within_limits(load)
    with closing(results):
        while level := next_level(load, slo, results.figures):
            index = len(results.figures)
            predicted = predict_point(
                cluster_spec, material, load, level, slo, None, sample_s, index=index, start_s=elapsed_s
            )
            band, elapsed_s = band_of(predicted, serving), predicted.end_s
            save_telemetry(folder, index, predicted.readings)
            results.add(audited(predicted, material, band), [predicted.warmup, predicted.measured])
            yield level, band


def band_of(predicted: Prediction, serving: Serving) -> Band:
    measured = predicted.measured
    in_flight = measured.duration_s.sum() / (predicted.figures["duration_s"] or 1)
    return error_band(
        *(serving.model, serving.hardware, serving.topology, cost_engine(serving)),
        *(measured.asked_input_tokens.mean(), measured.asked_output_tokens.mean(), max(1, in_flight)),
    )


def audited(predicted: Prediction, material: Material, band: Band) -> Point:
    figures = predicted.figures | {
        "ttft_error": band.ttft,
        "tpot_error": band.tpot,
        "throughput_error": band.throughput,
        "ttft_error_below": band.ttft_below,
    }
    figures |= counter_figures(predicted.counters, figures)
    figures = widened(figures, figures, [predicted.measured], predicted.slo)
    evidence = Evidence(
        *(Subject(Target("", "")), material.workload, predicted.phase),
        *(Recording(0, cut_short=predicted.cut_short), predicted.measured, figures),
    )
    audits = [Audit(check.__name__, *finding) for check in AUDITS if (finding := check(evidence))]
    return Point(figures | verdict(audits), audits, predicted.counters)
