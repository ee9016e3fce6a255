import socket

from engines.process import Process
from orchestrator.node import addresses, ports
from orchestrator.node.node import Node


def test_reserved_ports_avoid_the_ephemeral_range_other_runs_and_listeners(monkeypatch):
    ephemeral = range(9000, 65001)
    with ports.reserve("127.0.0.1", 4, ephemeral) as first, ports.reserve("127.0.0.1", 4, ephemeral) as free:
        assert first + 3 < ephemeral.start
    with socket.create_server(("127.0.0.1", first + 2), reuse_port=True):
        draws = iter([first, free, free, first])
        monkeypatch.setattr(ports.random, "randrange", lambda *_: next(draws))
        with ports.reserve("127.0.0.1", 4, ephemeral) as held, ports.reserve("127.0.0.1", 2, ephemeral) as other:
            assert (held, other) == (free, first)


def test_a_process_is_not_started_on_an_older_listeners_port(tmp_path):
    node = Node("here", addresses.loopback(None))
    node._supervisor = "unused"
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as older:
        port = older.getsockname()[1]
        assert node.start(Process("agg-0", "agg", "here", ("true",), "", (port,)), tmp_path / "log") == port
