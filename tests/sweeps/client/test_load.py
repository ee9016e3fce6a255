"""The load generator against scripted servers. Times are only bounded from below, by the servers' own waits."""

import itertools
import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from engines.problems import BadInput
from orchestrator.facts.endpoint import describe
from sweeps.client import connection, pool, tls
from sweeps.client.fleet import run_phase
from sweeps.client.phase import Phase
from sweeps.client.target import Target
from sweeps.traffic.request_spec import RequestSpec
from tests.conftest import require
from tests.rigs.command import ROOT, wait_until
from tests.rigs.load.clients import client
from tests.rigs.load.scripted_server import all_at_once, closed_port, healthy_stream, scripted_server, sse, token, usage
from tests.rigs.load.sweeping import WORKLOAD, failed, sweep, when_measured


def slow(seconds):
    def reply(body):
        time.sleep(seconds)
        return healthy_stream(body)

    return when_measured(reply)


def run(url, phase, tokens=1, tick=lambda *counts: None):
    target = Target(url, "m")
    request = target.request("/v1/completions", {"prompt": [1], "max_tokens": tokens, "stream": True})
    return run_phase(phase, target, lambda number: [RequestSpec(request, 1, tokens)], 1, 0, tick)


@pytest.mark.parametrize("through", ["directly", "the proxy"])
def test_no_pool_caps_the_load(through):
    with scripted_server(when_measured(all_at_once(300))) as server:
        port = closed_port()
        code = "from engines.proxy.server import main; main()"
        with subprocess.Popen(
            [sys.executable, "-c", code, "--host=127.0.0.1", f"--port={port}", f"--agg=w={server.url}"],
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        ) as proxy:
            try:
                if through == "the proxy":
                    proxy.stdout.readline()
                    server.url = f"http://127.0.0.1:{port}"
                ((point, _),) = sweep(server, concurrency=[300], requests_per_user=1)
            finally:
                proxy.kill()
    assert (point.figures["peak_concurrency"], point.figures["errors"]) == (300, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="kernel stamps need Linux")
def test_a_late_reader_does_not_make_a_token_late():
    sent, ticks = [], itertools.count()

    def reply(body):
        yield sse(token(finish="length"))
        sent.append(time.time_ns())
        time.sleep(0.3)

    def tick(*counts):
        if server.requests and next(ticks) == 0:
            wait_until(lambda: sent)
            time.sleep(0.05)

    with scripted_server(lambda body: time.sleep(0.15) or reply(body)) as server:
        start_s, _, ttft_ms = run(server.url, Phase(1, 1, 30), tick=tick).take_rows()[0, :3]
    assert start_s + ttft_ms / 1000 <= sent[0] / 1e9 + 1e-6


def test_without_kernel_stamps_it_still_measures(monkeypatch):
    monkeypatch.setattr(connection, "SO_TIMESTAMPNS", None)
    monkeypatch.delattr(connection.select, "epoll", raising=False)
    with scripted_server(slow(0.02)) as server:
        ((point, requests),) = sweep(server)
    assert (failed(point), requests.ttft_ms.min() >= 20) == ([], True)
    assert "no kernel timestamps" in repr(point.audits)


def test_many_slow_streams_lose_no_token_and_none_comes_early():
    argv = [sys.executable, ROOT / "benchmarks/rigs/metronome.py", "--ttft-ms=20", "--tpot-ms=5", "--lifetime-s=60"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            recording = run(url, Phase(40, 80, 30), tokens=100)
            truth = client.get(f"{url}/truth").json()
        finally:
            server.kill()
    rows = recording.take_rows()
    assert (recording.failures, truth["peak_concurrent"], set(rows[:, 10])) == (0, 40, {100})
    assert all(
        ours >= real - 0.01
        for ours, real in zip(sorted(rows[:, 2]), sorted(r["ttft_ms"] for r in truth["requests"]), strict=True)
    )


def test_failures_stay_in_the_counts_and_out_of_the_latencies():
    replies = itertools.cycle(
        [healthy_stream, lambda _: (500, {"error": "no"}), healthy_stream, lambda _: [sse(token()), None]]
    )
    with scripted_server(when_measured(lambda body: next(replies)(body))) as server:
        ((point, requests),) = sweep(server)
    figures = point.figures
    assert (figures["requests"], figures["errors"], figures["slo_attainment"], failed(point)) == (4, 2, 0.5, ["errors"])
    assert list(requests.ttft_ms.isna()) == [False, True, False, True]
    assert figures["output_tok_s_per_gpu"] * 2 * figures["duration_s"] == pytest.approx(10)


def test_a_connection_cut_after_the_last_token_is_no_success():
    with scripted_server(when_measured(lambda body: [*healthy_stream(body), None])) as server:
        assert sweep(server)[0][0].figures["errors"] == 4


def test_a_connection_that_the_server_closed_while_idle_is_not_used():
    with scripted_server(idle_s=0.05) as server:
        results = sweep(server, rate=[5, 5], arrival="constant", requests=2)
    assert [point.figures["errors"] for point, _ in results] == [0, 0]
    assert len(server.requests) == 4


def test_an_idle_connection_expires_before_a_server_would_close_it(monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_NS", 10**6)
    threads = set()

    def reply(body):
        threads.add(threading.current_thread())
        return healthy_stream(body)

    with scripted_server(when_measured(reply)) as server:
        sweep(server, rate=[10], arrival="constant", requests=3)
    assert len(threads) == 3


def test_the_steady_window_leaves_out_a_slow_first_wave():
    waits = itertools.chain([0.6] * 3, itertools.repeat(0.01))
    with scripted_server(when_measured(lambda body: slow(next(waits))(body))) as server:
        ((point, requests),) = sweep(server, concurrency=[3], requests_per_user=10)
    figures = point.figures
    assert (figures["peak_concurrency"], figures["steady_requests"], figures["ttft_ms_p99"] >= 600) == (3, 27, True)
    assert figures["steady_ttft_ms_mean"] == pytest.approx(requests.ttft_ms[3:].mean())
    assert figures["steady_output_tok_s"] > figures["output_tok_s"]


def test_the_default_ramp_is_as_long_as_the_server_needs_to_prefill_everyone():
    one_at_a_time = threading.Lock()

    def reply(body):
        with one_at_a_time:
            time.sleep(0.03)
        yield sse(token())
        time.sleep(0.15)
        yield from healthy_stream(body)

    with scripted_server(when_measured(reply)) as server:
        ((point, requests),) = sweep(server, concurrency=[4], requests_per_user=2, warmup_per_user=1, ramp_s=None)
    assert point.figures["ramp_s"] >= 0.08
    assert requests.start_s[3] - requests.start_s[0] >= 0.04


def test_a_point_can_run_for_a_duration():
    with scripted_server(slow(0.02)) as server:
        ((point, requests),) = sweep(server, concurrency=[2], duration_s=0.3)
    assert (requests.start_s + requests.duration_s).max() - requests.start_s.min() >= 0.25
    assert (2 <= len(requests) <= 2 * 16, failed(point)) == (True, [])


def test_time_queued_behind_a_cap_counts():
    with scripted_server(slow(0.25)) as server:
        ((point, requests),) = sweep(server, rate=[20], arrival="constant", max_concurrency=1, requests=7)
    assert all(requests.send_delay_ms >= requests.index * 200 - 1)
    assert all(requests.ttft_ms >= requests.send_delay_ms + 250)
    assert (point.figures["peak_concurrency"], failed(point)) == (1, ["load"])


def test_requests_that_the_cap_never_let_through_are_failures():
    with scripted_server(slow(1)) as server:
        ((point, requests),) = sweep(server, rate=[100], max_concurrency=1, requests=5, timeout_s=0.1)
    assert (point.figures["requests"], point.figures["errors"], point.figures["ttft_ms_p50"]) == (5, 5, None)
    assert sum("before it could be sent" in error for error in requests.error) == 4


@pytest.mark.parametrize(("limit", "errors"), [("idle_timeout_s", 1), ("request_timeout_s", 2), ("timeout_s", 2)])
def test_a_stalled_stream_fails_and_a_trickle_only_at_a_hard_limit(limit, errors):
    lines = iter([b": still here\n\n", sse(token())])

    def reply(body):
        line = next(lines)
        for _ in range(16):
            yield line
            time.sleep(0.05)
        yield sse(token(finish="length"), usage(100, 5))

    with scripted_server(when_measured(reply)) as server:
        ((_, requests),) = sweep(server, concurrency=[2], requests_per_user=1, **{limit: 0.45})
    assert [f"load.{limit}" in error for error in requests.error.dropna()] == [True] * errors


def test_a_starved_client_says_that_it_was_the_limit():
    previous = signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.04))
    try:
        with scripted_server() as server:
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            ((point, _),) = sweep(server, rate=[50], requests=70)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert failed(point) == ["client"]


def test_a_server_that_is_gone_fails_every_request():
    recording = run(f"http://127.0.0.1:{closed_port()}", Phase(2, 5, 30))
    assert ["refused" in error for error in recording.errors] == [True] * 5


def test_https(monkeypatch):
    openssl = require(shutil.which("openssl"), "needs openssl")
    options = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *options.split()], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert", "key")
    with scripted_server(tls=context) as server:
        assert "certificate" in run(server.url, Phase(1, 1, 30)).errors[0]
        with pytest.raises(BadInput, match="SSL_CERT_FILE"):
            describe(server.url, None, WORKLOAD)
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        monkeypatch.setattr(tls, "_context", ssl.create_default_context)  # the first is cached
        assert describe(server.url, None, WORKLOAD).model == "m"
        ((point, _),) = sweep(server, replace(WORKLOAD, isl=900_000), concurrency=[2], requests_per_user=2)
    assert (point.figures["requests"], point.figures["errors"]) == (4, 0)


def like_sglangs_router(body):
    if "input_ids" not in body:
        return healthy_stream(body) if isinstance(body["prompt"], str) else (422, {"error": "not a string"})
    counts = range(1, body["sampling_params"]["max_new_tokens"] + 1)
    meta = ({"prompt_tokens": len(body["input_ids"]), "completion_tokens": count} for count in counts)
    return [sse(*({"text": "", "meta_info": info} for info in meta), b"[DONE]")]


@pytest.mark.parametrize(("extra_body", "key"), [({"top_p": 0.5}, "input_ids"), ({"logit_bias": {}}, "prompt")])
def test_token_ids_go_to_generate_where_only_that_takes_them_and_no_field_is_lost(extra_body, key):
    with scripted_server(like_sglangs_router) as server:
        ((point, requests),) = sweep(server, replace(WORKLOAD, extra_body=extra_body))
    _, body = server.requests[-1]
    assert key in body
    assert extra_body.items() <= body.get("sampling_params", body).items()
    assert (set(requests.input_tokens), set(requests.output_tokens), failed(point)) == ({100}, {5}, [])
