import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeps.connection import Exchange
from sweeps.records import Recorder
from sweeps.stream import read_reply
from tests.rigs.command import CAPTURES
from tests.rigs.scripted_server import sse, token, usage

DONE = b"[DONE]"


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def counted(text, count, finish=None):
    return token(text, finish, usage={"prompt_tokens": 9, "completion_tokens": count})


def record(*timed_chunks):
    pieces = [(ms * 10**6, sse(chunk)) for ms, chunk in timed_chunks]
    return Recorder(0, 0).add(Exchange(0, pieces[-1][0], 200, pieces), warmup=False)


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
    ids=["role first", "reasoning", "several a chunk", "empty tokens", "closing total", "one token"],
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
    assert reply == read_reply(200, [(0, plain)])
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
        (200, b"", "no streamed token"),
    ],
)
def test_an_abnormal_end_is_never_a_success(status, body, words):
    assert words in read_reply(status, [(0, body)]).error
