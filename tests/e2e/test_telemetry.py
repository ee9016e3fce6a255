from dataclasses import replace

from sweeps.store.results import load_runs
from sweeps.telemetry.breakdown import TERMS, ttft_breakdown


def test_the_main_job_records_every_term_and_no_term_follows_the_clients_ttft(main_job):
    [run] = load_runs(main_job.folder)
    point = run.points[0]
    breakdown = ttft_breakdown(point)
    assert tuple(breakdown.terms_ms) == TERMS and breakdown.unexplained_ms > 0
    slower = ttft_breakdown(replace(point, figures=point.figures | {"ttft_ms_mean": breakdown.ttft_ms + 500}))
    assert slower.terms_ms == breakdown.terms_ms
