import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps.client.connection import Exchange
from sweeps.client.records import Gaps, Recording
from sweeps.client.stream import Reply
from sweeps.store.results import request_table
from sweeps.traffic.request_spec import RequestSpec
from tests.rigs.command import CAPTURES
from tests.rigs.engines.sglang import CAPTURES as SGLANG_CAPTURES
from tests.rigs.load.scripted_server import sse, token, usage

DONE = b"[DONE]"


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def counted(text, count, finish=None):
    return token(text, finish, usage={"prompt_tokens": 9, "completion_tokens": count})


def read_reply(status, pieces, **options):
    reply = Reply(**options)
    reply.status = status
    for start in range(0, len(pieces), 7):
        reply.feed(pieces[start : start + 7])
    return reply.finish()


def facts(reply):
    return reply.chunk_times_ns, reply.input_tokens, reply.output_tokens, reply.error


def recorded(*timed_chunks, asked=9):
    pieces, recording = [(round(ms * 10**6), sse(chunk)) for ms, chunk in timed_chunks], Recording(0)
    recording.add(RequestSpec(b"", 9, asked), Exchange(b"", read_reply(200, pieces), 0, ended_ns=pieces[-1][0]), 0, 0)
    return recording


def record(*timed_chunks):
    return request_table(recorded(*timed_chunks), 0, False).astype(object).replace({np.nan: None}).iloc[0]


@pytest.mark.parametrize(
    ("chunks", "ttft", "tpot", "tokens"),
    [
        ([(1, delta(role="assistant", content="")), (300, delta(content="a")), (310, delta(content="b"))], 300, 10, 2),
        ([(100, delta(reasoning_content="a")), (900, delta(content="b"))], 100, 800, 2),
        ([(10, token()), (50, token("four")), (90, token("more")), (600, usage(5, 9))], 10, 10, 9),
        ([(1, counted("", 0)), (20, counted("", 1)), (30, counted("a", 2)), (40, counted("", 3))], 20, 10, 3),
        ([(10, token()), (20, token()), (500, counted("", 2, "length"))], 10, 10, 2),
        ([(10, token())], 10, None, 1),
    ],
    ids=["role first", "reasoning", "late usage", "empty tokens", "closing total", "one token"],
)
def test_what_counts_as_a_token(chunks, ttft, tpot, tokens):
    result = record(*chunks, (1000, DONE))
    assert (result.ttft_ms, result.tpot_ms, result.output_tokens, result.error) == (ttft, tpot, tokens, None)


@given(
    st.sampled_from(["sse-chat.txt", "sse-completions-token-ids.txt"]),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.booleans(),
    st.data(),
)
def test_a_real_stream_reads_the_same_however_it_is_framed_and_cut(name, newline, spaced, data):
    plain = (CAPTURES / name).read_bytes()
    raw = (b": ping\n\nid: 1\n" + plain.replace(b"data: ", b"data: " if spaced else b"data:")).replace(b"\n", newline)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(raw) - 1), max_size=400)))
    reply = read_reply(200, [(0, raw[start:end]) for start, end in itertools.pairwise([0, *cuts, len(raw)])])
    assert facts(reply) == facts(read_reply(200, [(0, plain)]))
    assert (reply.error, reply.output_tokens) == (None, 6)


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (
            200,
            (CAPTURES / "error-prefill-killed-stream.http200.txt").read_bytes(),
            "error event: Internal server error",
        ),
        (400, (CAPTURES / "error-too-long.http400.json").read_bytes(), "HTTP 400: This model's maximum context"),
        (200, sse(token(), {"error": "late"}, DONE), "error event: late"),
        (200, sse(token(), token()), "no finish_reason"),
        (200, sse(token(finish="abort"), DONE), "abort"),
        (200, sse(token(), b"{oops", DONE), "malformed"),
        (200, sse(DONE), "no streamed token"),
        (200, sse(token()) + b"event: error\ndata: busy\n\n" + sse(DONE), "error event: busy"),
        (200, sse(token(finish={"type": "abort"})), "abort"),
        (200, b'{"choices": [{"text": "not streamed"}]}', "no streamed token"),
        (200, b"", "no streamed token"),
    ],
)
def test_an_abnormal_end_is_never_a_success(status, body, words):
    assert words in read_reply(status, [(0, body)]).error


def test_tokens_are_not_chunks():
    chunks = [(10, token()), *((50 + 40 * n, token("four")) for n in range(10)), (500, usage(9, 41)), (500, DONE)]
    result = record(*chunks)
    assert (result.output_tokens, result.chunks, result.tpot_ms) == (41, 11, 10)
    assert recorded(*chunks).gaps.statistics_ms((50,)) == pytest.approx([40, 40], rel=0.001)


def test_a_tool_call_is_output():
    assert record((5, delta(role="assistant")), (70, delta(tool_calls=[{"index": 0}])), (80, DONE)).ttft_ms == 70


def test_the_first_gap_has_its_own_figure():
    result = record((50, token()), *((550 + 10 * n, token()) for n in range(5)), (600, DONE))
    assert (result.ttft_ms, result.first_gap_ms) == (50, 500)


texts = st.sampled_from(["", "a", "é", "\u2028", "🙂", '"error"', "data: [DONE]", "\n\n", '"finish_reason":null'])
framings = st.tuples(
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"data: ", b"data:"]),
    st.sampled_from([b"", b": note", b"id: 7", b"retry: 10", b"event: message", b"event: chunk", b"datum: x"]),
    st.booleans(),
)


@settings(max_examples=300)
@given(st.lists(st.tuples(texts, framings), min_size=1, max_size=12), st.booleans(), st.booleans(), st.data())
def test_legal_sse_reads_the_same_however_it_is_cut_sized_or_labelled(events, bom, padded, data):
    raw, ends = b"\xef\xbb\xbf" * bom, []
    for count, (text, (newline, field, other, multiline)) in enumerate(events, 1):
        chunk = counted(text, count, "length" if count == len(events) else None) | {"pad": "x" * 100_000 * padded}
        lines = json.dumps(chunk, ensure_ascii=False, indent=1 if multiline else None).encode().split(b"\n")
        raw += b"".join(line + newline for line in [*([other] if other else []), *(field + line for line in lines)])
        ends.append(len(raw) + 1)  # the blank line is whole at its first byte
        raw += newline + b"event: ping" + newline + b"data: not json" + newline * 2
    cuts = [*sorted(data.draw(st.sets(st.integers(1, len(raw) - 1), max_size=60))), len(raw)]
    reply = read_reply(200, [(end, raw[start:end]) for start, end in itertools.pairwise([0, *cuts])], keep_output=True)
    assert facts(reply) == ([min(cut for cut in cuts if cut >= end) for end in ends], 9, len(events), None)
    assert reply.text == "".join(text for text, _ in events)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(texts, st.integers(0, 2), st.sampled_from([None] * 6 + ["stop", "abort", "fault"]))),
    st.booleans(),
)
def test_skimming_reads_a_stream_as_parsing_it_in_full_does(events, running):
    pieces, count = [], 0
    for stamp, (text, tokens, end) in enumerate(events):
        chunk = counted(text, count := count + tokens, end) if running else token(text, end)
        pieces.append((stamp, sse(token(text, error="late") if end == "fault" else chunk)))
    assert facts(read_reply(200, pieces)) == facts(read_reply(200, pieces, keep_output=True))


def test_the_gap_histogram_is_within_a_tenth_of_a_percent():
    gaps, times = Gaps(), np.cumsum(np.random.default_rng(0).lognormal(16, 1, (500, 100)), axis=1).astype(int)
    for request in times:
        gaps.add(request.tolist())
    exact = np.diff(times) / 1e6
    assert gaps.statistics_ms((50, 99)) == pytest.approx([exact.mean(), *np.percentile(exact, [50, 99])], rel=0.001)


@pytest.mark.parametrize("keep_output", [False, True])
@pytest.mark.parametrize(("name", "tokens"), [("generate-cumulative.txt", 4), ("generate-incremental.txt", 3)])
def test_real_streams_of_sglangs_generate(name, tokens, keep_output):
    events = (SGLANG_CAPTURES / name).read_bytes().strip().split(b"\n\n")
    reply = read_reply(200, [(at, event + b"\n\n") for at, event in enumerate(events)], keep_output=keep_output)
    assert (reply.chunk_times_ns, reply.output_tokens, reply.error) == (list(range(tokens)), tokens, None)
    assert len(reply.token_ids) == tokens * keep_output


@pytest.mark.parametrize(
    "body",
    [
        sse({"meta_info": {"completion_tokens": 0, "finish_reason": {"type": "abort", "message": "no KV"}}}, DONE),
        b'{"error":{"message":"no KV"}}',
    ],
    ids=["an abort on /generate", "a bare body"],
)
def test_an_error_under_status_200_keeps_its_message(body):
    assert read_reply(200, [(1, body)]).error.endswith(": no KV")
