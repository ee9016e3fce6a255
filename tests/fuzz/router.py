"""Sends damaged HTTP and JSON to routers of its own, on loopback, whose workers' replies are damaged too.

Usage: python -m tests.fuzz.router [--cpu-seconds 600] [--seed 0]
"""

import asyncio
import contextlib
import gc
import json
import os
import re
import traceback
from random import Random
from unittest import mock

import httptools
import uvloop

from engines.http import server
from engines.process import API_KEY_ENV
from engines.proxy.server import GENERATING, DualDispatchProxy, Proxy
from sweeps.client.phase import no_collections
from tests.fuzz.mutation import cut, damage_bytes, damage_json, main

KEY = "open-sesame"
AT_ONCE = 100
WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"\n", b"\0", b" ", b":", b"\xff", b"-1", b"0\r\n\r\n", b"f" * 17, b"9" * 30, b"HTTP/1.0"),
    *(b"content-length: 5\r\n", b"transfer-encoding: chunked\r\n", b"connection: upgrade\r\nupgrade: h2c\r\n"),
    *(b"CONNECT ", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"a" * 70_000, b"HTTP/1.1 100 Continue\r\n\r\n", b"101"),
]
HEADERS = ["expect: 100-continue", "connection: upgrade\r\nupgrade: h2c", "x-pdrun-ranks: 1,0", "x-pdrun-workers: p,d"]
FIELDS = {"n": 2, "seed": 1, "stream": True, "echo": True, "logprobs": 1, "max_tokens": 1, "sampling_params": {"n": 1}}
REPLY = {
    "id": "1",
    "choices": [{"index": 0, "text": "a"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1},
    "kv_transfer_params": {"remote_block_ids": [1]},
}
LAST = b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"


def framed(random, head, body):
    if random.random() < 0.5:
        return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in cut(random, body))
    return b"%btransfer-encoding: chunked\r\n\r\n%b0\r\n\r\n" % (head, chunks)


def request(random, harm):
    fields = {"prompt": random.choice(("a", [1, 2], ["a", "b"]))} | dict(random.sample(list(FIELDS.items()), 3))
    lines = [f"POST {random.choice((*GENERATING, '/tokenize'))} HTTP/1.1", *random.sample(HEADERS, random.randrange(3))]
    lines += [] if harm == "key" else [f"authorization: Bearer {KEY}"]
    lines += [f"x-damage: {random.getrandbits(32)}"] if harm == "worker" else []
    body = json.dumps(damage_json(random, fields) if harm == "json" else fields).encode()
    data = framed(random, "\r\n".join([*lines, ""]).encode(), body)
    return damage_bytes(random, data, WORDS) if harm == "http" else data


async def worker(reader, writer, faults):
    with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
        while head := await reader.readuntil(b"\r\n\r\n"):
            body = await reader.readexactly(int(re.search(rb"\ncontent-length: (\d+)", head)[1]))
            if KEY.encode() not in head:
                faults.append(f"a request with no key reached a worker: {head!r}")
            damage = re.search(rb"x-damage: (\d+)", head)
            random = Random(damage[1] if damage else 0)
            reply = json.dumps(damage_json(random, REPLY) if damage and random.random() < 0.5 else REPLY).encode()
            if re.search(rb'"stream": ?true', body):
                reply = b"data: %b\n\ndata: [DONE]\n\n" % reply
            reply = framed(random, b"HTTP/1.1 200 OK\r\n", reply)
            writer.write(damage_bytes(random, reply, WORDS) if damage and random.random() < 0.5 else reply)
            if damage:
                return


def statuses(data):
    """Raises unless the bytes are HTTP responses."""
    seen = []

    class Callbacks:
        def on_message_complete(self):
            seen.append(parser.get_status_code())

    parser = httptools.HttpResponseParser(Callbacks())
    parser.feed_data(data)
    return [status for status in seen if status != 100]


async def case(seed, ports):
    random = Random(seed)
    harm, count = random.choice(("none", "key", "json", "json", "http", "http", "http", "worker")), random.randint(1, 3)
    # Damaged workers have routers to themselves, since they close connections that a router has pooled.
    port = random.choice(ports[::2] if harm == "worker" else ports[1::2])
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    received = b""
    # Damaged HTTP may leave the router waiting for more. Any other case has to end.
    with contextlib.closing(writer), contextlib.suppress(ConnectionError, RuntimeError):
        for piece in cut(random, b"".join(request(random, harm) for _ in range(count)) + LAST):
            writer.write(piece)
            await asyncio.sleep(0)
        if random.random() < 0.1:
            await asyncio.sleep(random.random() / 50)
            writer.transport.abort()
            return
        with contextlib.suppress(*[asyncio.TimeoutError] * (harm == "http")):
            while more := await asyncio.wait_for(reader.read(2**16), 0.1 if harm == "http" else 300):
                received += more
    if harm != "worker":  # whose damage may be relayed
        seen = statuses(received)
        assert 500 not in seen, (harm, seen)
        assert harm != "none" or seen == [200] * (count + 1), (harm, seen)
        assert harm != "key" or seen == [401], (harm, seen)


async def run(seeds, faults):
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: faults.append(context))
    workers = await asyncio.start_server(lambda *ends: worker(*ends, faults), "127.0.0.1", 0, limit=2**20, backlog=999)
    url = f"http://127.0.0.1:{workers.sockets[0].getsockname()[1]}"
    p, d, policy = {"p": url}, {"d": url}, "least_loaded"
    kinds = [(Proxy, {}, d, policy), (Proxy, p, d, policy), (DualDispatchProxy, p, d, policy, {"p": 1})]
    proxies = [kind(*arguments) for kind, *arguments in kinds for _ in range(2)]
    routers = [await server.listen(server.guarded(proxy.routes()), "127.0.0.1", 0) for proxy in proxies]
    ports, queue = [router.sockets[0].getsockname()[1] for router in routers], iter(seeds)

    async def user():
        for seed in queue:
            try:
                await case(seed, ports)
            except Exception as error:
                faults.append(f"seed {seed}: {error!r}")

    await asyncio.gather(*(user() for _ in range(AT_ONCE)))
    for _ in range(100):
        if not any(type(each) is server._Connection and each._site.key == KEY for each in gc.get_objects()):
            break
        await asyncio.sleep(0.1)
    else:
        faults.append("a closed connection is still in memory")
    if any(any(proxy._decode._in_flight.values()) for proxy in proxies):
        faults.append("a worker still counts as loaded")
    for each in (workers, *routers):
        each.close()


def fuzz(seeds):
    faults = []
    with (
        no_collections(),  # what is freed only by one would pile up between them
        mock.patch.dict(os.environ, {API_KEY_ENV: KEY}),
        mock.patch.object(server, "LINGER_S", 60),  # this process may be starved for longer than a client would be
        mock.patch.object(server.logging, "exception", lambda message: faults.append(traceback.format_exc())),
    ):
        uvloop.run(run(seeds, faults))
    gc.collect()
    assert not faults, (seeds, faults[:3])


if __name__ == "__main__":
    main(fuzz, 2000)
