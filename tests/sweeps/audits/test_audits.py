"""Each audit, with its fault planted in a scripted server or in the workers' counters."""

import itertools
from dataclasses import replace

import pytest

from engines.vllm.metrics import COUNTERS
from orchestrator.agent.scrape import parse_metrics, read_counters
from sweeps.sweep import Snapshot
from tests.rigs.command import CAPTURES
from tests.rigs.load.scripted_server import healthy_stream, scripted_server, sse, token, usage
from tests.rigs.load.sweeping import WORKLOAD, Quiet, failed, sweep, when_measured

# Eight requests of 100 tokens.
HEALTHY = {
    "prefill-0": {"requests": 4, "tokens_computed": 400},
    "prefill-1": {"requests": 4, "tokens_computed": 400},
    "decode-0": {"requests": 8, "tokens_transferred": 800},
}
LINK = {"transfers": 8, "bytes_transferred": 8e9}


def flags(changes=None, shared=0, reply=healthy_stream, kv_usage=0, **subject):
    def snapshot():
        counters = {}
        for name, grown in HEALTHY.items():
            now = grown | (changes or {}).get(name, {}) if len(server.requests) == 8 else {}
            counters.setdefault(name[:-2], {})[name] = dict.fromkeys(COUNTERS, 0) | now
        return Snapshot(counters, {"decode-0": kv_usage}, {"router": {"router": 0}})

    with scripted_server(when_measured(reply)) as server:
        ((point, _),) = sweep(server, replace(WORKLOAD, isl_cached=shared), Quiet(snapshot), subject, requests=8)
    assert point.figures["valid"] == ("failed" not in point.figures["flags"])
    # The scripted server sends a reply in one piece, and a busy machine may disturb the client.
    return ";".join(flag for flag in point.figures["flags"].split(";") if not flag.startswith(("token_", "client")))


@pytest.mark.parametrize(
    ("changes", "shared", "expected"),
    [
        pytest.param({}, 0, "", id="healthy"),
        pytest.param(
            {"decode-0": {"tokens_transferred": 0, "tokens_computed": 800}}, 0, "kv_transfer:failed", id="none moved"
        ),
        pytest.param({"decode-0": {"tokens_computed": 100}}, 0, "kv_transfer:failed", id="one recomputed"),
        pytest.param({"decode-0": {"failed_transfers": 1}}, 0, "kv_transfer:failed", id="one failed"),
        pytest.param({"decode-0": {"tokens_computed": 100, "preemptions": 1}}, 0, "", id="preemption"),
        pytest.param(
            {"prefill-0": {"requests": 0}, "prefill-1": {"requests": 0}}, 0, "kv_transfer:failed", id="no prefill"
        ),
        pytest.param({"prefill-0": {"tokens_cached": 96}}, 0, "cache_hits:failed", id="hits unasked"),
        pytest.param({"prefill-0": {"tokens_cached": 6 * 64}}, 70, "", id="first misses and rounding"),
        pytest.param({}, 70, "cache_hits:failed", id="prefix evicted"),
        pytest.param(
            {"prefill-0": {"requests": 100}, "prefill-1": {"requests": 0}}, 0, "idle_worker:failed", id="idle"
        ),
        pytest.param({"prefill-0": {"requests": 8}, "prefill-1": {"requests": 0}}, 0, "", id="idle by chance"),
        pytest.param({"decode-0": LINK | {"transfer_s": 0.001}}, 0, "", id="fast link"),
    ],
)
def test_the_engines_counters(changes, shared, expected):
    assert flags(changes, shared) == expected


SENT = {"requests": 8, "transfers": 8, "bytes_transferred": 2**23}


@pytest.mark.parametrize(
    ("prefill", "decode", "outcome", "words"),
    [
        (SENT, {"tokens_computed": 0}, "passed", "Prefill sent 8.0 MiB in 8 transfers, and decode computed 0"),
        (SENT, {"tokens_computed": 100}, "failed", "computed 100"),
        (SENT | {"transfers": 6}, {}, "failed", "6 transfers"),
        (SENT | {"failed_handshakes": 1}, {}, "failed", "1 transfers failed"),
        ({"requests": 8}, {"tokens_transferred": 800}, "passed", "the KV of 800 prompt tokens; 0 transfers"),
        ({"requests": 8}, {"tokens_transferred": 0}, "failed", "the KV of 0"),
        ({"requests": 8}, {"handoffs": 8}, "passed", "took over 8 requests"),
        ({"requests": 8}, {"handoffs": 4}, "failed", "took over 4 requests"),
        ({"requests": 8}, {"requests": 8}, "unknown", "proves the routing"),
        pytest.param({"requests": 0}, {"requests": 8}, "failed", "Decode served some alone", id="always"),
        pytest.param({"requests": 5}, {"requests": 8}, "failed", "Decode served some alone", id="at first"),
        ({}, {}, "unknown", "no request counters"),
    ],
)
def test_each_kind_of_proof_of_a_transfer(prefill, decode, outcome, words):
    def snapshot():
        done = len(server.requests) == 8
        roles = {"prefill": prefill, "decode": decode}
        return Snapshot({role: {role: now if done else dict.fromkeys(now, 0)} for role, now in roles.items()})

    with scripted_server() as server:
        ((point, _),) = sweep(server, observer=Quiet(snapshot), requests=8)
    (audit,) = (audit for audit in point.audits if audit.name == "kv_transfer")
    assert (audit.outcome, words in audit.detail) == (outcome, True), audit


def test_a_link_at_the_pace_of_tcp_is_flagged(monkeypatch):
    monkeypatch.setattr("sweeps.audits.evidence.Evidence.duration_s", 60)
    half_a_gb_s = {"decode-0": LINK | {"transfer_s": 16}}
    assert "transfer_link:warning" in flags(half_a_gb_s)
    assert "transfer_link" not in flags(half_a_gb_s, on_cpu=True)


def test_kv_that_is_never_freed_spoils_the_point():
    assert flags(kv_usage=0.3) == "kv_freed:failed"


def test_kv_that_is_freed_late_is_waited_for():
    gauge = itertools.chain([0.3] * 3, itertools.repeat(0))
    with scripted_server() as server:
        assert failed(sweep(server, observer=Quiet(lambda: Snapshot(kv_usage={"w": next(gauge)})))[0][0]) == []


def test_workers_that_share_a_device():
    devices = {"prefill-0": ("GPU 0",), "decode-0": ("GPU 0", "GPU 1")}
    assert (flags(devices=devices), flags(devices=devices, on_cpu=True)) == (
        "shared_device:failed",
        "shared_device:warning",
    )


@pytest.mark.parametrize("claimed", [99, 200])
def test_usages_cached_tokens_are_never_believed(claimed):
    counts = {"prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": claimed}}

    def reply(body):
        return [sse(token(finish="length"), {"choices": [], "usage": counts})]

    assert flags(reply=reply) == ""
    with scripted_server(when_measured(reply)) as server:
        assert "cache_hits:unknown" in sweep(server)[0][0].figures["flags"]


def test_a_refused_flush_is_retried_and_then_flagged():
    refusals = itertools.chain([["decode-0"], []], itertools.repeat(["decode-0"]))
    with scripted_server() as server:
        results = sweep(server, observer=Quiet(flush_caches=refusals.__next__), concurrency=[1, 1])
    assert [failed(point) for point, _ in results] == [[], ["cache_flush"]]


@pytest.mark.parametrize("counts", [[usage(100, 2)], []])
def test_a_short_output_is_never_credited_in_full(counts):
    with scripted_server(when_measured(lambda _: [sse(token(), token(finish="stop"), *counts)])) as server:
        ((point, requests),) = sweep(server)
    assert (set(requests.output_tokens), "lengths" in failed(point)) == ({2}, True)


def test_a_longer_prompt_is_reported_and_flagged():
    with scripted_server(when_measured(lambda _: [sse(token(finish="length"), usage(120, 5))])) as server:
        ((point, _),) = sweep(server)
    assert (point.figures["input_tokens_mean"], failed(point)) == (120, ["lengths"])


@pytest.mark.parametrize(
    ("answers", "real_model", "expected"),
    [
        ([" 27, 28"] * 3, True, ["passed", "passed"]),
        (["!!!!!!!!"] * 3, None, ["failed", "failed"]),
        ([" 27, 28", " 27, 28", " the the"], None, ["passed", "failed"]),
        ([" one two"] * 3, None, ["unknown", "unknown"]),
        ([" one two"] * 3, True, ["failed", "failed"]),
        ([], False, [None, None]),
    ],
    ids=["healthy", "garbage", "garbage later", "a stand-in server", "a real model gone wrong", "dummy weights"],
)
def test_the_probe_catches_garbage(answers, real_model, expected):
    texts = iter(answers)

    def reply(body):
        return [sse(token(next(texts), "length"))] if "25, 26," in body["prompt"] else healthy_stream(body)

    with scripted_server(reply) as server:
        results = sweep(server, subject={"real_model": real_model}, probe=True, concurrency=[1, 1])
    assert [{audit.name: audit.outcome for audit in point.audits}.get("probe") for point, _ in results] == expected


@pytest.mark.parametrize(("cores", "expected"), [(1, ["router"]), (3, ["router"]), (8, [])])
def test_a_router_that_fills_the_cores_that_it_can_use_spoils_the_point(monkeypatch, cores, expected):
    def snapshot():
        return Snapshot(cpu_s={"router": {"r": 180 if len(server.requests) == 8 else 0}})

    monkeypatch.setattr("sweeps.audits.evidence.Evidence.duration_s", 60)
    with scripted_server() as server:
        ((point, _),) = sweep(server, WORKLOAD, Quiet(snapshot), {"router_cores": cores}, requests=8)
    assert [name for name in failed(point) if name != "client"] == expected


@pytest.mark.parametrize(("others_s", "flagged"), [(6, False), (30, True)])
def test_other_programs_on_a_cpu_workers_cores_are_named(monkeypatch, others_s, flagged):
    def snapshot():
        return Snapshot(cpu_s={"others": {"each core": others_s * (len(server.requests) == 8)}})

    monkeypatch.setattr("sweeps.audits.evidence.Evidence.duration_s", 60)
    with scripted_server() as server:
        ((point, _),) = sweep(server, WORKLOAD, Quiet(snapshot), requests=8)
    assert ("busy_host:warning" in point.figures["flags"]) == flagged


def test_counters_are_read_from_real_vllms_metrics():
    counters = read_counters(parse_metrics((CAPTURES / "metrics-decode-1-after-transfer.txt").read_text()), COUNTERS)
    assert [counters[name] for name in ("tokens_transferred", "tokens_computed", "bytes_transferred")] == [
        300,
        0,
        17694720,
    ]
