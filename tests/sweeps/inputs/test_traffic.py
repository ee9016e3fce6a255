"""What is sent, and when."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeps.client.phase import Phase, Shard
from sweeps.client.target import Dialect, Target
from sweeps.settings import Workload
from sweeps.traffic import draws, rendering
from sweeps.traffic.tokens import Runs
from tests.rigs.load.inputs import material_of, write_lines
from tests.rigs.load.scripted_server import healthy_stream, scripted_server, sse, token, usage
from tests.rigs.load.sweeping import WORKLOAD, failed, sweep


def prompts(server):
    return [body.get("prompt") or body["messages"] for _, body in server.requests]


@given(st.integers(2, 6), st.integers(1, 4), st.integers(0, 99))
def test_no_run_of_tokens_repeats_before_the_alphabet_is_used_up(alphabet, length, seed):
    runs = Runs(range(alphabet), seed)
    assert len({tuple(runs.run(serial, length)) for serial in range(runs.capacity(length))}) == alphabet**length


@pytest.mark.parametrize("clients", [1, 2])
def test_prompts_share_their_groups_prefix_and_nothing_more_across_points(clients):
    with scripted_server() as server:
        workload = replace(WORKLOAD, isl_cached=40, prefix_groups=2)
        results = sweep(server, workload, concurrency=[1, 3, 3], min_requests=6, warmup_per_user=1, clients=clients)
    sent = prompts(server)
    assert [point.figures["requests"] for point, _ in results] == [6, 12, 12]
    assert {len(prompt) for prompt in sent} == {100}
    assert len({tuple(prompt[:40]) for prompt in sent}) == 2
    assert len({prompt[40] for prompt in sent}) == len(sent) == 37


@pytest.mark.parametrize(
    "dialect",
    [Dialect("completions", True, ()), Dialect("generate", True, ()), Dialect("chat", False, ("usage",), overhead=7)],
)
@pytest.mark.parametrize("lengths", [{"isl": 90_000}, {"isl": 600_000}, {"isl": 1030, "isl_cached": 1027 - 7}])
def test_a_long_prompt_cut_from_the_shared_text_is_the_one_that_its_tokens_spell(dialect, lengths, monkeypatch):
    def requests():
        traffic = rendering.Traffic(material_of(**lengths), Target("http://a", "é", extra_body={"n": 1}), dialect, 4)
        return [spec for number in range(4) for spec in traffic.opening(number)]

    cut = requests()
    monkeypatch.setattr(rendering, "LONG_TOKENS", 10**9)
    assert [replace(spec, request=bytes(spec.request)) for spec in cut] == requests()
    assert not any(spec.held_bytes for spec in cut)


def test_a_strict_server_gets_text_of_the_exact_length():
    def strict(body):
        if not isinstance(body["prompt"], str) or "ignore_eos" in body:
            return 400, {"error": "unknown field"}
        words = body["prompt"].split()
        return healthy_stream(body | {"prompt": [0] * (1 + len(words) + sum(len(word) > 5 for word in words))})

    with scripted_server(strict) as server:
        ((_, requests),) = sweep(server, replace(WORKLOAD, extra_body={"top_k": 3}))
    assert set(requests.input_tokens) == {100}
    assert {body["top_k"] for _, body in server.requests} == {3}


@pytest.mark.parametrize("distribution", ["normal", "lognormal", "uniform"])
def test_lengths_have_the_asked_mean_and_spread_within_their_bounds(distribution):
    length = Workload(isl=1000, isl_stdev=200, osl=1, distribution=distribution).input_length
    drawn = np.array(draws.lengths(length, distribution, 20_000, np.random.default_rng(0)))
    assert (drawn.mean(), drawn.std()) == pytest.approx((1000, 200), rel=0.02)
    assert length.low <= drawn.min() < drawn.max() <= length.high


def test_every_point_gets_the_same_lengths():
    with scripted_server() as server:
        (first, one), (_, other) = sweep(
            server, replace(WORKLOAD, isl_stdev=30, osl_stdev=2), concurrency=[1, 2], requests=4
        )
    assert list(one.input_tokens) == list(other.input_tokens)
    assert (one.input_tokens.nunique() > 1, failed(first)) == (True, [])


@pytest.mark.parametrize(("kind", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 3)])
def test_arrivals_have_the_asked_rate_and_burstiness(kind, variation):
    gaps = np.diff(draws.arrivals(kind, 3, 50, 50_000, seed=0))
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.001)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.05, abs=1e-6)


@given(st.integers(1, 5), st.none() | st.integers(5, 20), st.integers(0, 50))
def test_client_processes_split_the_sessions_between_them(count, users, sessions):
    phase, shards = Phase(users, sessions, 1), [Shard(index, count) for index in range(count)]
    parts = [list(shard.sessions(phase)) for shard in shards]
    assert sorted(number for part in parts for number in part) == list(range(sessions))
    assert [len(part) for part in parts] == [shard.session_count(phase) for shard in shards]


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_a_conversation_carries_the_servers_own_replies_after_a_pause(api):
    def reply(body):
        chunk = token(" Yes.", "length") if api == "completions" else {"choices": [{"delta": {"content": " Yes."}}]}
        chunk["choices"][0]["token_ids"] = [7, 8]
        return [sse(chunk), *healthy_stream(body)]

    with scripted_server(reply) as server:
        workload = replace(WORKLOAD, api=api, turns=3, turn_isl=10, think_s=0.02)
        ((_, requests),) = sweep(server, workload, requests=6)
    first, second, _, fresh, *_ = prompts(server)
    assert list(requests.turn) == [0, 1, 2] * 2
    assert second[: len(first)] == first != fresh
    if api == "chat":
        assert second[1]["role"] == "assistant"
        assert second[1]["content"].startswith(" Yes.")
    else:
        assert (second[100:102], len(second)) == ([7, 8], 112)
    pauses = requests.start_s.shift(-1) - requests.start_s - requests.duration_s
    assert pauses[requests.turn < 2].sum() > 0.01


def test_a_trace_is_replayed_at_each_speed_with_its_shared_blocks():
    rows = [(0, 600, [1, 2]), (200, 1030, [1, 2, 3]), (400, 520, [1, 4])]
    trace = write_lines(
        "t.jsonl", ({"timestamp": t, "input_length": n, "output_length": 3, "hash_ids": h} for t, n, h in rows)
    )
    with scripted_server() as server:
        results = sweep(server, replace(WORKLOAD, trace=trace), speed=[2, 4])
    for (point, requests), speed in zip(results, (2, 4), strict=True):
        assert list(requests.start_s - requests.start_s[0]) == pytest.approx([0, 0.2 / speed, 0.4 / speed], abs=1e-6)
        assert (list(requests.input_tokens), point.figures["rate"]) == ([600, 1030, 520], pytest.approx(5 * speed))
    a, b, c = sorted(prompts(server)[:3], key=lambda prompt: [600, 1030, 520].index(len(prompt)))
    assert (b[:600], c[:512]) == (a, a[:512])
    assert c[512] != a[512]
    assert a[0] not in {prompt[0] for prompt in prompts(server)[3:]}


def test_the_users_own_prompts_are_sent_whole_and_never_twice_alike():
    own = write_lines(
        "p.jsonl", [{"prompt": "Why is the sky blue?", "output_tokens": 3}, {"prompt": "Écris un poème."}]
    )
    with scripted_server() as server:
        ((point, requests),) = sweep(server, replace(WORKLOAD, prompts=own, api="chat"))
    texts = [messages[0]["content"] for messages in prompts(server)]
    assert sorted(text.partition("\n")[2] for text in texts) == ["Why is the sky blue?"] * 2 + ["Écris un poème."] * 2
    assert (len(set(texts)), sorted(requests.output_tokens), failed(point)) == (4, [3, 3, 5, 5], [])


def test_a_server_that_adds_to_token_ids_gets_text():
    def adds_bos(body):
        count = len(body["prompt"].split() if isinstance(body["prompt"], str) else body["prompt"])
        return [sse(token(finish="length"), usage(count + 1, body["max_tokens"]))]

    with scripted_server(adds_bos) as server:
        assert set(sweep(server)[0][1].input_tokens) == {100}
