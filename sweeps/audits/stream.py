"""Audits of whether the streams showed what was counted and timed."""

from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, WARNING, Evidence, Finding
from sweeps.client.token_times import Doubt

LENGTH_TOLERANCE = 0.01
CHUNK_TOLERANCE = 0.05  # a chunk is not always one token
MAX_DOUBTED_SHARE = 1 / 3
MAX_UNREMARKED_SHARE = 0.05
_DOUBTS = {
    Doubt.ALL_AT_ONCE: (
        FAILED,
        "came all at once, so they have no TPOT, and their TTFT is that of the whole reply. A gateway probably buffers "
        "the stream (in nginx, set proxy_buffering off), or the server's stream interval is as long as the output.",
    ),
    Doubt.UNSEEN_TOKENS: (
        FAILED,
        "count more tokens than their chunks hold, so TPOT reads low. The server probably hides reasoning or special "
        "tokens. Have it stream them, for example with workload.extra_body.skip_special_tokens=false.",
    ),
    Doubt.HIDDEN_REASONING: (
        WARNING,
        "began with reasoning that was not streamed. TTFT includes it, and TPOT is that of the tokens after it.",
    ),
    Doubt.BUNCHED: (
        WARNING,
        "had chunks that came together, probably from a gateway's buffer. TPOT allows for that; TTFT and ITL show it.",
    ),
    Doubt.ESTIMATED: (
        WARNING,
        "had much of their output in the first chunk, and no running usage. Its tokens were judged by its text, so "
        "TPOT may be off by over 10%. Ask for more output, or use a shorter stream interval.",
    ),
    Doubt.TOO_SHORT: (UNKNOWN, "came all at once, so they have no TPOT. Ask for more output tokens."),
}


def token_times(evidence: Evidence) -> Finding:
    doubts, replies = evidence.recording.doubts, evidence.successes
    untimed = doubts[Doubt.ALL_AT_ONCE] + doubts[Doubt.UNSEEN_TOKENS]
    for doubt, count in sorted(doubts.items(), key=lambda item: (_DOUBTS[item[0]][0] != FAILED, -item[1])):
        outcome, what = _DOUBTS[doubt]
        seen = f"{count:,} of {replies:,} replies {what}"
        if (untimed if outcome == FAILED else count) > MAX_DOUBTED_SHARE * replies:
            return outcome, seen
        if outcome == FAILED and untimed > max(1, MAX_UNREMARKED_SHARE * replies):
            return WARNING, seen
    return None


def lengths(evidence: Evidence) -> Finding:
    """Where a reply gave no counts, its chunks stand for its output tokens."""
    requests = evidence.measured
    succeeded = requests.error.isna()
    uncounted = int((succeeded & requests.input_tokens.isna()).sum())
    none_counted = uncounted == succeeded.sum()
    fixes = {
        "output": "Check that the server honours ignore_eos, and that its context has room.",
        "input": "The server rewrites prompts; try the other workload.api.",
    }
    notes = []
    if uncounted:
        fixes["output"] += " If a chunk holds several tokens, have the server send its usage."
        notes.append(f"{uncounted:,} replies gave no token counts, so chunks were counted in their place.")
    for side, fix in fixes.items():
        real, asked = requests[f"{side}_tokens"], requests[f"asked_{side}_tokens"]
        if (known := succeeded & real.notna() & asked.notna()).any():
            real, asked = real[known], asked[known]
            notes.append(f"The {side} averaged {real.mean():,.1f} tokens, of {asked.mean():,.1f} asked for.")
            if (real - asked).abs().mean() > (CHUNK_TOLERANCE if none_counted else LENGTH_TOLERANCE) * asked.mean():
                return FAILED, " ".join([*notes, fix])
    return UNKNOWN if none_counted else PASSED, " ".join(notes) or "No request succeeded."
