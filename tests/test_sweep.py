"""The load generator and the audits, against servers whose behaviour the tests script."""

import itertools
import shutil
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.vllm_metrics import COUNTERS
from orchestrator.launch.measure import read_counters
from sweeps import connection
from sweeps.closed_loop import ClosedLoop
from sweeps.prompts import Prompts
from sweeps.settings import Load, Slo, Workload
from sweeps.sweep import Snapshot, Subject, Sweep
from sweeps.target import Target
from tests.conftest import require
from tests.rigs.command import CAPTURES
from tests.rigs.scripted_server import closed_port, healthy_stream, scripted_server, sse, token, usage

WORKLOAD = Workload(isl=100, osl=5)
LOAD = Load(concurrency=[1], requests_per_user=4, min_requests=0, warmup_per_user=0, timeout_s=30)


class Quiet:
    def __init__(self, *snapshots):
        self._snapshots = itertools.cycle(snapshots or [Snapshot()])

    def snapshot(self):
        return next(self._snapshots)

    def tick(self):
        pass

    def progress(self, *counts):
        pass


def sweep(server, workload=WORKLOAD, observer=None, **load):
    load = replace(LOAD, **load)
    running = Sweep(
        Subject(Target(server.url, "m"), 2, block_size=16), workload, load, Slo(30_000, 30_000), observer or Quiet()
    )
    server.requests.clear()
    return [running.measure(index) for index in range(len(load.concurrency))]


def when_measured(reply):
    """The short requests that find the dialect out get a healthy reply."""
    return lambda body: (reply if body["max_tokens"] == WORKLOAD.osl else healthy_stream)(body)


def failed(point):
    return [audit.name for audit in point.audits if audit.outcome == "failed"]


@given(st.integers(2, 6), st.integers(0, 5), st.integers(1, 4), st.integers(0, 99))
def test_no_prompt_repeats_before_the_alphabet_is_used_up(alphabet, shared, unique, seed):
    prompts = Prompts(alphabet, shared, unique, seed)
    drawn = {tuple(prompts.draw()) for _ in range(alphabet**unique)}
    assert len(drawn) == alphabet**unique == prompts.capacity
    assert len({(len(prompt), prompt[:shared]) for prompt in drawn}) == 1


def test_prompts_share_the_prefix_and_nothing_more_across_points():
    with scripted_server() as server:
        results = sweep(server, replace(WORKLOAD, isl_cached=40), concurrency=[1, 3], min_requests=6, warmup_per_user=1)
    prompts = [body["prompt"] for _, body in server.requests]
    assert [(point.figures["requests"], int(table.warmup.sum())) for point, table in results] == [(6, 1), (12, 3)]
    assert {(len(prompt), *prompt[:40]) for prompt in prompts} == {(100, *prompts[0][:40])}
    assert len({prompt[40] for prompt in prompts}) == len(prompts) == 22


def test_a_strict_server_gets_text_of_the_exact_length():
    def strict(body):
        if not isinstance(body["prompt"], str) or "ignore_eos" in body:
            return 400, {"error": "unknown field"}
        words = body["prompt"].split()
        return healthy_stream(body | {"prompt": [0] * (1 + len(words) + sum(len(word) > 5 for word in words))})

    with scripted_server(strict) as server:
        ((_, requests),) = sweep(server)
    assert set(requests.input_tokens) == {100}


def test_every_user_is_in_flight_at_once():
    everyone = threading.Barrier(300)

    def reply(body):
        everyone.wait(20)
        return healthy_stream(body)

    with scripted_server(when_measured(reply)) as server:
        ((point, _),) = sweep(server, concurrency=[300], requests_per_user=1)
    assert (point.figures["requests"], point.figures["errors"], failed(point)) == (300, 0, [])


@pytest.mark.skipif(sys.platform != "linux", reason="kernel stamps need Linux")
def test_a_late_reader_does_not_make_a_token_late():
    sent = threading.Event()
    times, calls = [], itertools.count()

    def reply(body):
        yield sse(token(finish="length"))
        times.append(time.time_ns())
        sent.set()
        time.sleep(0.3)

    def draw():
        if next(calls) == 2:  # the client is busy with a prompt while the first token arrives
            sent.wait(10)
            time.sleep(0.05)
        return connection.request_bytes(Target(server.url, "m"), "/v1/completions", b"{}")

    with scripted_server(reply) as server:
        time.sleep(0.05)
        exchanges = ClosedLoop(2, 3, 30, ramp_s=0.2).run(server.url, draw, lambda: None)
        assert next(exchanges).reply(None).chunk_times_ns[0] <= times[0]
        exchanges.close()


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


def test_a_stalled_stream_ends_at_the_limit_as_a_failure():
    def stall(body):
        yield sse(token())
        time.sleep(2)

    with scripted_server(when_measured(stall)) as server:
        ((point, requests),) = sweep(server, timeout_s=0.3)
    assert "timed out" in requests.error[0]
    assert (failed(point), point.figures["ttft_ms_p50"], point.figures["goodput_req_s"]) == (
        ["errors", "load"],
        None,
        0,
    )


def test_a_short_output_is_not_credited_in_full():
    with scripted_server(when_measured(lambda _: [sse(token(), token(finish="stop"), usage(100, 2))])) as server:
        ((point, requests),) = sweep(server)
    assert (set(requests.output_tokens), failed(point)) == ({2}, ["lengths"])


def test_a_server_that_is_gone_fails_every_request():
    exchanges = ClosedLoop(2, 5, 30).run(f"http://127.0.0.1:{closed_port()}", bytes, lambda: None)
    assert ["refused" in exchange.reply(None).error for exchange in exchanges] == [True] * 5


def test_https(tmp_path, monkeypatch):
    openssl = require(shutil.which("openssl"), "needs openssl")
    options = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([openssl, *options.split()], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    monkeypatch.setattr(connection, "_tls_context", lambda: ssl.create_default_context(cafile="cert"))
    with scripted_server(tls=tls) as server:
        ((point, _),) = sweep(server, replace(WORKLOAD, isl=900_000), concurrency=[2], requests_per_user=2)
    assert (point.figures["requests"], point.figures["errors"]) == (4, 0)


@pytest.mark.parametrize(
    ("prefill", "decode", "shared", "expected"),
    [
        ({}, {"tokens_transferred": 400}, 0, []),
        ({}, {"tokens_computed": 400}, 0, ["kv_transfer"]),
        ({}, {"tokens_transferred": 300, "tokens_computed": 100}, 0, ["kv_transfer"]),
        ({}, {"tokens_transferred": 400, "tokens_computed": 100, "preemptions": 1}, 0, []),
        ({}, {"tokens_transferred": 400, "failed_transfers": 1}, 0, ["kv_transfer"]),
        ({"tokens_cached": 384}, {"tokens_transferred": 400}, 0, ["cache_hits"]),
        ({"tokens_cached": 192}, {"tokens_transferred": 208}, 70, []),
        ({}, {"tokens_transferred": 400}, 70, ["cache_hits"]),
    ],
)
def test_the_engines_counters_are_audited(prefill, decode, shared, expected):
    zero = dict.fromkeys(COUNTERS, 0)
    snapshots = [
        Snapshot({"prefill": {"p": zero | p}, "decode": {"d": zero | d}}) for p, d in (({}, {}), (prefill, decode))
    ]
    with scripted_server() as server:
        ((point, _),) = sweep(server, replace(WORKLOAD, isl_cached=shared), Quiet(*snapshots))
    assert failed(point) == expected
    assert point.figures["valid"] == (not expected)


def test_counters_are_read_from_real_vllms_metrics():
    counters = read_counters((CAPTURES / "metrics-decode-1-after-transfer.txt").read_text(), COUNTERS)
    assert (counters["tokens_transferred"], counters["tokens_computed"], counters["bytes_transferred"]) == (
        300,
        0,
        17694720,
    )
