"""What the field calls the columns of a trace. Of several names that a file has, the first in its list counts."""

import re
from collections.abc import Iterable

from sweeps.datasets.spelling import plain_name

OUTPUT_NAMES = (
    *("output_length", "GeneratedTokens", "Response tokens", "output_tokens", "output_tokens_count", "out", "osl"),
    *("completion_tokens", "completion_tokens_count", "num_decode_tokens", "num_output_tokens", "decode_tokens"),
    *("output_len", "output_token_count", "output_sequence_length", "response_length", "token_size", "tokens_out"),
    *("expected_output_len", "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "out_len", "gen_len"),
    *("output_toks", "generated_tokens_count", "num_generated_tokens", "target_length"),
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens", "num_predict"),
)
NAMES = {
    "time": (
        *("timestamp", "t", "time", "arrival", "arrival_time", "arrived_at", "start", "start_time", "started_at"),
        *("timestamp_start", "relative_timestamp", "request_time", "send_time", "created", "created_at", "datetime"),
        *("arrival_timestamp", "request_timestamp", "submit_time", "received_at", "ts", "offset", "date"),
    ),
    "end": ("end_time", "ended_at", "timestamp_end"),
    "input": (
        *("input_length", "ContextTokens", "Request tokens", "input_tokens", "prompt_tokens", "in", "isl"),
        *("input_tokens_count", "prompt_tokens_count", "num_prefill_tokens", "num_input_tokens", "num_prompt_tokens"),
        *("prefill_tokens", "input_len", "prompt_len", "prompt_length", "input_token_count", "prompt_token_count"),
        *("input_sequence_length", "input_tokens_total", "prompt_size", "tokens_in", "in_len", "input_toks"),
        *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "text_tokens"),
    ),
    "output": OUTPUT_NAMES,
    "hash_ids": ("hash_ids", "block_hashes", "block_hash_ids", "total_hashes", "block_ids"),
    "block_size": ("block_size",),
    "session": ("session_id", "conversation_id", "provided_session_id", "poor_man_session_id", "session", "trace_id"),
    "id": ("chat_id",),
    "parent": ("parent_chat_id",),
    "agent": ("agent_id",),
    "delay": ("delay", "think_time", "requeue_delay", "inter_arrival_time", "inter_arrival"),
    "duration": ("api_time", "duration", "request_duration", "duration_e2e"),
    "cached": ("prefix_tokens", "cached_tokens", "gen_ai.usage.cache_read.input_tokens"),
    "media": ("NumImages", "num_audios", "num_videos", "images", "image", "audio", "video"),
}
UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
"""How many of each make a second."""
_TIMES = ("time", "end", "delay", "duration")
_UNIT_WORDS = {
    "s": "s|secs?|seconds",
    "ms": "ms|msec|millis|milliseconds",
    "us": "[u\u03bc]s|usec|micros|microseconds",
    "ns": "ns|nanos?|nanoseconds",
}
_ENDING = re.compile(f"(unix|epoch|utc|in)?({'|'.join(f'(?P<{u}>{words})' for u, words in _UNIT_WORDS.items())})?")
_IN_SECONDS = ("t", "arrivedat", "relativetimestamp", "thinktime", "apitime", "requeuedelay", "requestduration")
_LARGER = re.compile(r"^(n|bestof)$|image|audio|video|multimodal|(reason|think|tool|system).*(tokens?|len|length)$")
_PLAIN = {meaning: [plain_name(name) for name in names] for meaning, names in NAMES.items()}
_KNOWN = {name for names in _PLAIN.values() for name in names}


def find_columns(keys: Iterable[str], chosen: dict[str, str]) -> dict[str, str]:
    """The key that has each meaning. chosen is workload.trace_columns."""
    keys, found = list(keys), {}
    for meaning, names in _PLAIN.items():
        wanted = [plain_name(chosen[meaning])] if meaning in chosen else names
        may_end_in_unit = meaning in _TIMES and meaning not in chosen
        matches = (key for name in wanted for key in keys if key == name or (may_end_in_unit and _ending(key, name)))
        if key := next(matches, None):
            found[meaning] = key
    return found


def unit_of(key: str) -> str | None:
    """That which a column's name gives, as arrival_ms does."""
    endings = (_ending(key, name) for meaning in _TIMES for name in _PLAIN[meaning])
    named = (unit for ending in endings if ending for unit in UNITS if ending[unit])
    return "s" if key in _IN_SECONDS else None if key in _KNOWN else next(named, None)


def adds_to_a_request(key: str) -> bool:
    """Whether a column that is not replayed may have made its requests larger."""
    return bool(_LARGER.search(key))


def _ending(key: str, name: str) -> re.Match[str] | None:
    return _ENDING.fullmatch(key, len(name)) if key.startswith(name) and key not in _KNOWN else None
