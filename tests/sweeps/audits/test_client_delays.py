"""The client's audit, on made-up points of 100 requests, each of 100 ms to its first token and 10 ms a token."""

import numpy as np
import pandas as pd
import pytest

from sweeps.audits.client import client
from sweeps.audits.evidence import Evidence, Subject
from sweeps.client.phase import Phase
from sweeps.client.records import Recording
from sweeps.client.target import Target
from sweeps.settings import Workload

STARTS = np.arange(100) * 0.5


def audited(pauses=(), open_loop=False, changed=slice(0), cpu_share=0.05, kernel_stamps=True, extra_s=0, **changes):
    columns = {"ttft_ms": 100.0, "e2e_ms": 400.0, "first_gap_ms": 10.0, "client_late_ms": 0.0, "output_tokens": 31}
    requests = pd.DataFrame({"start_s": STARTS, "error": None, **columns})
    for name, value in changes.items():
        requests.loc[requests.index[changed], name] = value
    requests["tpot_ms"] = (requests.e2e_ms - requests.ttft_ms) / 30
    duration_s = 50 + extra_s
    recording = Recording(0, pauses=list(pauses), cpu_share=cpu_share, kernel_stamps=kernel_stamps)
    recording.stalled_share = sum(end - start for start, end in pauses) / duration_s
    phase = Phase(None, 100, 30, arrivals_s=STARTS) if open_loop else Phase(1, 100, 30)
    figures = {"requests": 100, "errors": 0, "duration_s": duration_s, "itl_ms_mean": 10}
    return client(Evidence(Subject(Target("", "")), Workload(), phase, recording, requests, figures))[:2]


def over_first_tokens(count):
    """Pauses of 80 ms that begin just before that many first tokens."""
    return {"pauses": [(start + 0.099, start + 0.179) for start in STARTS[:count]], "changed": slice(count)}


def test_pauses_between_the_first_and_last_token_move_only_itl():
    outcome, detail = audited([(start + 0.2, start + 0.3) for start in STARTS])
    assert outcome == "warning" and "20% of the time" in detail and "ITL's percentiles" in detail


def test_a_few_first_tokens_that_were_read_late_move_nothing():
    assert audited(**over_first_tokens(6), ttft_ms=175, first_gap_ms=0)[0] == "passed"


@pytest.mark.parametrize("stamps", [{"first_gap_ms": 0}, {"kernel_stamps": False}])
def test_many_first_tokens_that_were_read_late_fail_with_the_figure_and_its_limit(stamps):
    outcome, detail = audited(**over_first_tokens(60), ttft_ms=175, **stamps)
    assert outcome == "failed" and "by 43%, against a limit of 25%" in detail
    assert "Other work held its core" in detail and "load.clients" not in detail


def test_tokens_that_the_server_sent_together_are_not_the_clients_fault():
    assert audited(changed=slice(60), ttft_ms=175, first_gap_ms=0)[0] == "passed"


@pytest.mark.parametrize(("late_ms", "outcome"), [(8, "passed"), (80, "failed")])
def test_an_open_loops_late_sends_count_as_far_as_they_lengthen_ttft(late_ms, outcome):
    late = {"client_late_ms": late_ms, "ttft_ms": 100 + late_ms, "e2e_ms": 400 + late_ms}
    assert audited(open_loop=True, changed=slice(None), **late)[0] == outcome


def test_users_who_wait_for_a_busy_client_call_for_more_clients():
    outcome, detail = audited(changed=slice(None), client_late_ms=200, cpu_share=0.7)
    assert outcome == "failed" and "req_s" in detail and "raise load.clients" in detail


def test_a_suspended_job_is_told_to_measure_again():
    outcome, detail = audited([(49.7, 79.7)], changed=slice(99, 100), e2e_ms=30_400, extra_s=30)
    assert outcome == "failed" and "stood still for 30 s, as in a suspended job" in detail
    assert "load.clients" not in detail
