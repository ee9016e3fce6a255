"""Starts the metronome and the proxies, on loopback."""

import http.client
import json
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rigs import peers
from rigs.clients import PYTHONS
from rigs.tree import CLIENT_CORE, SERVER_CORE, Tree

HOST = "127.0.0.1"
PROXIES = ("pdrun", "vllm-router")
START_S = 60
POLL_S = 0.1


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def get(url: str, path: str) -> bytes:
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)  # ignores HTTP_PROXY
    try:
        connection.request("GET", path)
        if (response := connection.getresponse()).status != 200:
            raise ConnectionError(f"GET {path} gave {response.status}")
        return response.read()
    finally:
        connection.close()


def truth(url: str) -> Any:
    return json.loads(get(url, "/truth"))


def ready(server: Tree, port: int) -> str:
    url = f"http://{HOST}:{port}"
    for _ in range(int(START_S / POLL_S)):
        time.sleep(POLL_S)
        if server.root.poll() is not None:
            break
        with suppress(OSError):
            get(url, "/v1/models")  # a router passes this on, so it shows that the worker is known
            return url
    raise server.failure(f"{server.log.stem} did not start")


@contextmanager
def metronome(folder: Path, ttft_ms: float, tpot_ms: float, limit_s: float, *options: str) -> Iterator[str]:
    port, script = free_port(), Path(__file__).resolve().with_name("metronome.py")
    argv = [sys.executable, str(script), f"--port={port}", f"--ttft-ms={ttft_ms}", f"--tpot-ms={tpot_ms}"]
    argv += [f"--lifetime-s={limit_s + START_S}", *options]
    with Tree(argv, SERVER_CORE, folder / "metronome.log", 0) as server:  # its cost is not sampled
        yield ready(server, port)


@contextmanager
def proxy(name: str, folder: Path, upstream: str, limit_s: float) -> Iterator[tuple[str, Tree]]:
    port = free_port()
    if name in PYTHONS:
        argv = [str(PYTHONS[name]), "-c", "from engines.proxy.server import main; main()", "--agg", f"w={upstream}"]
    else:
        argv = [peers.program(name), "--worker-urls", upstream, "--policy", "round_robin", "--log-level", "error"]
        argv += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
        argv += ["--worker-startup-check-interval", "1"]
    argv += ["--host", HOST, "--port", str(port)]
    with Tree(argv, CLIENT_CORE, folder / "proxy.log", limit_s + START_S, peers.QUIET) as server:
        yield ready(server, port), server
