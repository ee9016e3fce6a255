"""Gives the client streams of known timing in many shapes, and damaged ones, some over a loopback socket of its own.

Usage: python -m tests.fuzz.stream [--cpu-seconds 600] [--seed 0]
"""

import contextlib
import json
import math
import socket
from random import Random

from sweeps.client.connection import Exchange
from sweeps.client.pool import Pool
from sweeps.client.records import NUMBERS, Recording
from sweeps.client.stream import MAX_ERROR_CHARS, Reply
from sweeps.client.token_times import Doubt
from sweeps.traffic.request_spec import RequestSpec
from tests.fuzz.mutation import cut, damage_bytes, damage_json, main

TTFT_NS, TPOT_NS = 60 * 10**6, 10 * 10**6
TEXTS = (" one", " two", " six", " né", ' "a"', " ten\n")
WORDS = [
    *(b"\n", b"\r", b"\r\n", b"\n\n", b"data:", b"data: [DONE]\n\n", b"event: error\n", b":", b"\xef\xbb\xbf", b"\xff"),
    *(
        b'"',
        b"\\",
        b"\\ud800",
        b"{",
        b"}",
        b"[" * 2000,
        b"null",
        b"1e999",
        b"-1",
        b"9" * 30,
        b'"error":1,',
        b"0\r\n\r\n",
    ),
    *(b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n", b"101", b"content-length: 3\r\n"),
]


def stream(random):
    """Events as (time, JSON), from a server that makes a token every TPOT_NS; and how many it made."""
    api, running = random.choice(("text", "chat", "chat", "generate")), random.random() < 0.4
    total, step = random.choice((16, 32, 100, 400)), random.choice((1, 1, 1, 4, 10, 100))
    counts = sorted({*range(random.choice((1, step)), total, step), total})
    # One way of hiding tokens at most, on a server that streams them singly.
    hides = random.choice(("", "", "reasoning", "empty head", "empty tail", "silent tail")) if step == 1 else ""
    part, events, before = total // random.choice((2, 4)), [], 0
    for count in counts:
        hidden = count <= part if hides in ("reasoning", "empty head") else bool(hides) and count > part
        text, before = "" if hidden else "".join(random.choices(TEXTS, k=count - before)), count
        usage, finish = {"prompt_tokens": 9, "completion_tokens": count}, "length" if count == total else None
        choice = {"text": text} if api == "text" else {"delta": {"content": text}}
        event = {"choices": [choice | {"finish_reason": finish}], "usage": usage if running else None}
        if api == "generate":
            event = {
                "text": text,
                "output_ids": [1],
                "meta_info": usage | {"finish_reason": finish and {"type": finish}},
            }
        if finish or not hidden or hides.startswith("empty"):
            events.append((TTFT_NS + (count - 1) * TPOT_NS, event))
    details = {"completion_tokens_details": {"reasoning_tokens": part * (hides == "reasoning")}}
    events.append((events[-1][0], {"choices": [], "usage": usage | details}))
    if not hides and random.random() < 0.2:  # a gateway passes on several events at a time, a moment apart
        held, last = random.choice((3, 7, 10**6)), len(events) - 1
        events = [
            (events[min(last, n - n % held + held - 1)][0] + 9000 * (n % held), e) for n, (_, e) in enumerate(events)
        ]
        events[-1] = max(events[-1][0], events[-2][0]), events[-1][1]
    return events, total


def pieces_of(random, events):
    style = {"separators": random.choice(((",", ":"), (", ", ": "))), "ensure_ascii": random.random() < 0.5}
    pieces = [(at, b"data: %b\n\n" % json.dumps(event, **style).encode()) for at, event in events]
    return [*pieces, (pieces[-1][0], b"data: [DONE]\n\n")]


def read(random, pieces, keep_output=False):
    exchange, batch = Exchange(b"", Reply(keep_output), 0, ended_ns=pieces[-1][0]), random.choice((1, 7, 64))
    exchange.reply.status = 200
    for start in range(0, len(pieces), batch):
        exchange.reply.feed(pieces[start : start + batch])
    return checked(exchange)


def checked(exchange):
    """Whatever came, the request's row is one that could be true."""
    reply, recording = exchange.parse().finish(exchange.broken), Recording(0)
    recording.add(RequestSpec(b"", 9, 9), exchange, 0, 0)
    row = dict(zip(NUMBERS, recording.numbers, strict=True))
    if reply.error is None:
        assert 0 <= row["ttft_ms"] <= row["e2e_ms"] and 1 <= row["output_tokens"] < 2**53, row
        assert math.isnan(row["tpot_ms"]) or 0 <= row["tpot_ms"] < math.inf, row
    else:
        assert 0 < len(reply.error) <= MAX_ERROR_CHARS and "\n" not in reply.error and math.isnan(row["ttft_ms"])
    (reply.whole_text + (reply.error or "")).encode()
    assert all(type(token) is int for token in reply.token_ids)
    return repr(row), reply.error, set(recording.doubts), row["tpot_ms"]


def over_http(random, pieces, listener):
    body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for _, piece in pieces[:20])
    data = damage_bytes(random, b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%b0\r\n\r\n" % body, WORDS)
    exchange = Exchange(b"POST", Reply(), 0, len(pieces))
    with Pool([f"http://127.0.0.1:{listener.getsockname()[1]}"]) as pool:
        pool.send(exchange)
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            pool.wait(5)
            connection.recv(4)
            for piece in cut(random, data[:60_000]):
                connection.sendall(piece)
                pool.wait(0)
        for _ in range(100):
            if not exchange.ended_ns:
                pool.wait(0.05)
        assert exchange.ended_ns
    checked(exchange)


def case(random, listener):
    (events, total), harm = stream(random), random.choice(("none", "none", "json", "bytes", "http"))
    if harm == "json":
        for index in random.choices((0, 1, -1, -2, random.randrange(len(events))), k=random.choice((1, 3))):
            events[index] = events[index][0], damage_json(random, events[index][1])
    pieces = pieces_of(random, events)
    if harm == "http":
        over_http(random, pieces, listener)
        return
    if harm == "bytes":
        index = random.randrange(len(pieces))
        pieces[index] = pieces[index][0], damage_bytes(random, pieces[index][1], WORDS)
    whole, skimmed = read(random, pieces, keep_output=True), read(random, pieces)
    recut = read(random, [(at, part) for at, piece in pieces for part in cut(random, piece)], keep_output=True)
    assert recut[:3] == whole[:3], (recut, whole)
    if harm == "none":
        assert skimmed[:3] == whole[:3], (skimmed, whole)
        _, error, doubts, tpot_ms = whole
        assert error is None, error
        assert doubts & {Doubt.ALL_AT_ONCE, Doubt.ESTIMATED} or abs(tpot_ms * 10**6 / TPOT_NS - 1) < 0.2, (whole, total)


def fuzz(seeds):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for seed in seeds:
            try:
                case(Random(seed), listener)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error


if __name__ == "__main__":
    main(fuzz, 1000)
