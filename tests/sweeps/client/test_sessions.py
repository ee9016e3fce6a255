"""Sessions with waits and parallel requests, several routers, and what a sweep shows and keeps of its replies."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from sweeps.audits.evidence import Subject
from sweeps.client import driver, fleet
from sweeps.client.fleet import clients_for, run_phase
from sweeps.client.phase import Phase
from sweeps.client.target import Target
from sweeps.store.results import request_table
from sweeps.traffic.request_spec import RequestSpec
from tests.rigs.load.scripted_server import healthy_stream, scripted_server
from tests.rigs.load.sweeping import WORKLOAD, Quiet, measure, sweep


def agent(target):
    """A first turn; two requests at once; and 50 ms after both, a last turn."""

    def opening(number):
        def spec(turn, follow=None, think_s=0.0):
            request = target.request("/v1/completions", {"prompt": [number, turn], "max_tokens": 1})
            return RequestSpec(request, 2, 1, turn=turn, think_s=think_s, follow=follow)

        joined = iter([[], [spec(2, think_s=0.05)]])
        return [spec(0, lambda reply: [spec(1, lambda reply: next(joined)) for _ in range(2)])]

    return opening


@pytest.mark.parametrize("phase", [Phase(1, 2, 30), Phase(None, 2, 30, np.array([0, 0.01]))], ids=["users", "rate"])
def test_a_sessions_requests_run_side_by_side_and_wait_for_each_other(phase):
    pairs = [threading.Barrier(2), threading.Barrier(2)]

    def reply(body):
        if body["prompt"][1] == 1:
            pairs[body["prompt"][0]].wait(20)
        return healthy_stream(body)

    with scripted_server(reply) as server:
        target = Target(server.url, "m")
        requests = request_table(run_phase(phase, target, agent(target), 1, 0, lambda progress: None), 0, False)
    assert (sorted(requests.turn), requests.error.count()) == ([0, 0, 1, 1, 1, 1, 2, 2], 0)
    if phase.users:
        assert list(requests.turn) == [0, 1, 1, 2] * 2
        assert requests.start_s[3] - (requests.start_s + requests.duration_s)[1:3].max() >= 0.049


@pytest.mark.parametrize("load", [{"concurrency": [4], "clients": 2}, {"rate": [500], "requests": 16}], ids=str)
def test_sessions_are_spread_over_the_routers_and_each_stays_on_one(load):
    with scripted_server() as first, scripted_server() as second:
        subject = Subject(Target(first.url, "m", more_urls=(second.url,)))
        measure(subject, replace(WORKLOAD, turns=2), on_ready=first.requests.clear, **load)
    sessions = [{tuple(body["prompt"][:100]) for _, body in server.requests} for server in (first, second)]
    assert (min(map(len, sessions)) >= 2, sessions[0] & sessions[1]) == (True, set())


def test_requests_past_the_room_for_them_are_built_when_due(monkeypatch):
    monkeypatch.setattr(driver, "MAX_PREPARED_BYTES", 1)
    with scripted_server() as server:
        sweep(server, concurrency=[4])
    assert len({tuple(body["prompt"]) for _, body in server.requests}) == 16


def test_there_are_enough_clients_to_open_every_socket(monkeypatch):
    monkeypatch.setattr(fleet.os, "sched_getaffinity", lambda pid: {0})
    monkeypatch.setattr(fleet.resource, "getrlimit", lambda limit: (4096, 4096))
    assert (clients_for(3000), clients_for(21_504)) == (1, 6)


def test_replies_are_kept_on_request_with_no_secret_and_figures_are_shown_live():
    observer = Quiet()
    with scripted_server() as server:
        subject = Subject(Target(server.url, "m", secrets=("a a a a",)))
        measure(subject, observer=observer, save_replies=True, rate=[10], arrival="constant", requests=3)
    assert observer.texts == [" *** a"] * 3
    assert (observer.figures["ttft_ms"] > 0, observer.figures["output_tok_s"] > 0) == (True, True)
