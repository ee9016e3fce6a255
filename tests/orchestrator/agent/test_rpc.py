import contextlib
import socket

import pytest

from orchestrator.agent.rpc import Link


def test_only_an_agent_with_the_jobs_key_is_heard():
    with socket.create_server(("127.0.0.1", 0)) as server:
        for key, heard in ((b"ours", True), (b"another job's", False)):
            with socket.create_connection(server.getsockname()) as near, server.accept()[0] as far:
                Link(near, key, leads=False).send("hello", 1)
                with contextlib.nullcontext() if heard else pytest.raises(ConnectionError, match="not signed"):
                    assert Link(far, b"ours", leads=True).receive() == ("hello", 1)
