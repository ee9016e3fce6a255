"""A token every 10 ms from 60 ms on, as servers and gateways really stream that."""

from types import SimpleNamespace

import pytest

from sweeps.audits.stream import lengths, token_times
from sweeps.store.results import request_table
from tests.rigs.load.scripted_server import token, usage
from tests.sweeps.client.test_stream import DONE, counted, delta, recorded

TOKENS = range(32)
END = 370


def at(index):
    return 60 + 10 * index


def words(count):
    return token(" word" * count)


def closed(chunks, total=None, finish_ms=END):
    return [*chunks, (finish_ms, token("", "length")), (finish_ms, total or usage(9, 32)), (finish_ms, DONE)]


def reasoned(count):
    total = usage(9, 32)
    total["usage"]["completion_tokens_details"] = {"reasoning_tokens": count}
    return total


def outcome(*streams):
    """The first one's row, and the worse finding of the two audits."""
    recording, *others = (recorded(*stream, asked=32) for stream in streams)
    for other in others:
        recording.merge(other)
    evidence = SimpleNamespace(recording=recording, successes=len(streams), measured=request_table(recording, 0, False))
    return evidence.measured.iloc[0], token_times(evidence) or lengths(evidence)


PLAIN = closed((at(n), token()) for n in TOKENS)
SHOWN = {
    "empty tail": (closed((at(n), token(" a" * (n < 8))) for n in TOKENS), 60, "passed"),
    "tail with no events": (closed((at(n), token()) for n in range(8)), 60, "passed"),
    "empty head": (closed((at(n), token(" a" * (n >= 8))) for n in TOKENS), 60, "passed"),
    "hidden reasoning": (closed(((at(n), delta(content="a")) for n in TOKENS[24:]), reasoned(24)), 300, "warning"),
    "zero usage": (closed(PLAIN[:32], usage(0, 0)), 60, "unknown"),
    "zeros in every chunk": (closed((at(n), counted(" a", 0)) for n in TOKENS), 60, "passed"),
    "the total in every chunk": (closed((at(n), counted(" a", 32)) for n in TOKENS), 60, "passed"),
    "eight a chunk": (closed((at(n), words(8)) for n in TOKENS[7::8]), 130, "passed"),
    "eight a chunk, counted": (closed((at(n), counted("x", n + 1)) for n in TOKENS[7::8]), 130, "passed"),
    "most in the first chunk": (closed([(at(23), words(24)), (END, words(8))]), 290, "warning"),
    "one, then many": (closed([(60, token()), (210, words(15)), (END, words(16))]), 60, "passed"),
    "a late finish": (closed(((at(n), words(8)) for n in TOKENS[7::8]), finish_ms=900), 130, "passed"),
    "a buffer of eight": (closed((at(n | 7), token()) for n in TOKENS), 130, "warning"),
}


@pytest.mark.parametrize(("stream", "ttft_ms", "audited"), SHOWN.values(), ids=SHOWN)
def test_tpot_is_true_where_the_stream_tells(stream, ttft_ms, audited):
    row, finding = outcome(stream)
    assert (row.ttft_ms, row.tpot_ms, row.e2e_ms, row.output_tokens, finding[0]) == (ttft_ms, 10, END, 32, audited)


NOT_SHOWN = {
    "buffered": ([closed((END, token()) for _ in TOKENS)], "buffers"),
    "held, then written one by one": ([closed(((END + n / 50, token()) for n in TOKENS), finish_ms=371)], "buffers"),
    "one chunk": ([closed([(END, words(32))])], "all at once"),
    "one of two gateways buffers": ([PLAIN, closed((END, token()) for _ in TOKENS)], "1 of 2"),
    "reasoning that is not even counted apart": ([closed(PLAIN[24:32])], "hides reasoning"),
    "cut short with no usage": ([PLAIN] * 7 + [[(60, token(finish="stop")), (60, DONE)]], "1 replies gave no token"),
    "many a chunk with no usage": ([closed(((at(n), words(8)) for n in TOKENS[7::8]), usage(0, 0))], "send its usage"),
}


@pytest.mark.parametrize(("streams", "cause"), NOT_SHOWN.values(), ids=NOT_SHOWN)
def test_a_figure_that_the_stream_cannot_show_fails_the_point(streams, cause):
    row, (audited, detail) = outcome(*streams)
    assert (audited, cause in detail, row.tpot_ms == 0) == ("failed", True, False)
