"""What a reply's chunks show of its tokens' times. TPOT divides a span by the tokens that came within that span."""

import math
from enum import Enum, auto
from typing import NamedTuple

from sweeps.client.stream import TOGETHER_NS, Reply

INSTANT_NS = 1_000_000  # a whole reply at this pace a token has no room to hide a slow one
BUNCH = 4
MIN_TOKENS_TO_STREAM = 8  # fewer may rightly come in one chunk
MAX_UNSEEN_SHARE = 0.1


class Doubt(Enum):
    ALL_AT_ONCE = auto()
    """There is no span, and so no TPOT."""
    TOO_SHORT = auto()
    """The same, in a reply of a few tokens."""
    UNSEEN_TOKENS = auto()
    """Some were counted that the stream neither shows nor places, so TPOT may read low."""
    ESTIMATED = auto()
    """So much came in the first chunk that judging its tokens by its text leaves TPOT uncertain."""
    HIDDEN_REASONING = auto()
    BUNCHED = auto()
    """With these two TPOT is true, but the first token was ready before it came."""


class TokenTimes(NamedTuple):
    chunks_ns: list[int]
    last_ns: int
    tpot_ns: float
    doubt: Doubt | None


def token_times(reply: Reply, start_ns: int) -> TokenTimes:
    """For a reply with no error."""
    times, total = reply.chunk_times_ns, reply.tokens
    hidden = 0 if reply.streams_reasoning else max(0, min(reply.reasoning_tokens, total - len(times)))
    doubt = Doubt.HIDDEN_REASONING if hidden else None
    last_ns, missing, opening = times[-1], total - hidden - len(times), _opening(times)
    # How many tokens had been generated when the opening chunks came, and at last_ns.
    last = total
    if total == len(times) and opening < min(BUNCH, total) and _opening(times[opening : opening + 2]) == 1:
        first, opening = 1.0, 1  # a first token that came late once is no gateway's buffer
    elif 0 < reply.first_count < total:
        first = reply.first_count
        last = reply.last_count if first < reply.last_count <= total else total
    elif missing <= 0:
        first = hidden + opening * (total - hidden) / len(times)
    elif blanks := _tokens_without_text(reply, missing):
        times = sorted(times + blanks)
        last_ns, opening = times[-1], _opening(times)
        first = hidden + opening
    else:
        first, last_ns = hidden + _opening_tokens(reply, total - hidden, opening), _end_of_output(reply)
        if reply.first_text_bytes and math.sqrt(first) / 2 > MAX_UNSEEN_SHARE * (total - first):
            doubt = Doubt.ESTIMATED
        doubt = Doubt.UNSEEN_TOKENS if _has_unseen_tokens(reply, missing, last_ns) else doubt
    if total < 2:
        return TokenTimes(times, last_ns, math.nan, None)

    tpot_ns = (last_ns - times[opening - 1]) / (last - first) if last - first > 0.5 else 0.0
    if tpot_ns >= TOGETHER_NS:
        if opening >= BUNCH or (len(times) > BUNCH and times[-1] - times[-BUNCH] < BUNCH * TOGETHER_NS // 2):
            doubt = doubt or Doubt.BUNCHED
        return TokenTimes(times, last_ns, tpot_ns, doubt)
    if total < MIN_TOKENS_TO_STREAM:
        return TokenTimes(times, last_ns, math.nan, Doubt.TOO_SHORT)
    if last_ns - start_ns < INSTANT_NS * (total - 1):
        return TokenTimes(times, last_ns, max(0, last_ns - times[0]) / (total - 1), None)
    return TokenTimes(times, last_ns, math.nan, Doubt.ALL_AT_ONCE)


def _opening(times: list[int]) -> int:
    """How many chunks came together at the start."""
    count = 1
    while count < len(times) and times[count] - times[count - 1] < TOGETHER_NS:
        count += 1
    return count


def _tokens_without_text(reply: Reply, missing: int) -> list[int]:
    """The empty chunks, if there is one for each missing token. An opening and a finishing one may be extra."""
    blanks = reply.blank_times_ns
    if sum(stamp < reply.chunk_times_ns[0] for stamp in blanks) == 1:
        blanks = blanks[1:]
    return blanks[:missing] if len(blanks) - missing in (0, 1) else []


def _opening_tokens(reply: Reply, tokens: int, opening: int) -> int:
    """With no count from the server, their share of the text tells."""
    if not reply.first_text_bytes:
        return opening
    chunks, by_text = len(reply.chunk_times_ns), tokens * reply.first_text_bytes / reply.text_bytes
    if_alike = opening * tokens // chunks
    if tokens % chunks == 0 and abs(by_text - if_alike) <= math.sqrt(if_alike) / 2:  # give or take a long word
        return if_alike
    return max(opening, min(round(by_text), tokens - chunks + opening))


def _end_of_output(reply: Reply) -> int:
    """Special tokens past an answer's end have no text, so the last one comes with the finish reason."""
    times, blanks = reply.chunk_times_ns, reply.blank_times_ns
    after_text = [stamp for stamp in blanks if stamp > times[-1]]
    if not after_text or (len(after_text) == 1 and 2 * reply.long_chunks > len(times)):
        return times[-1]
    return after_text[-1] if after_text[-1] - times[-1] > max(TOGETHER_NS, _mean_gap_ns(times) / 2) else times[-1]


def _has_unseen_tokens(reply: Reply, missing: int, last_ns: int) -> bool:
    """Tokens that no chunk is long enough to hold, and for which no time passed at the end."""
    times = reply.chunk_times_ns
    in_tail = (last_ns - times[-1]) / max(1, _mean_gap_ns(times))
    unseen = missing - max(in_tail, sum(stamp > times[0] for stamp in reply.blank_times_ns))
    return unseen > max(2, MAX_UNSEEN_SHARE * reply.tokens) and 4 * reply.long_chunks < min(unseen, len(times))


def _mean_gap_ns(times: list[int]) -> float:
    return (times[-1] - times[0]) / max(1, len(times) - 1)
