import contextlib
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.process import NodeBinding
from orchestrator.node import addresses, environment
from orchestrator.node.errors import Failed
from orchestrator.node.node import Node
from tests.rigs.fake_gpus import UUIDS


def test_a_node_with_no_routable_address_is_named(monkeypatch):
    def has(**hosts):
        entries = {name: [SimpleNamespace(family=socket.AF_INET, address=host)] for name, host in hosts.items()}
        monkeypatch.setattr(addresses.psutil, "net_if_addrs", lambda: entries)

    has(lo="127.0.1.1", eth0="169.254.0.7")
    with pytest.raises(Failed, match=r"node7 has no address.*\n.*launcher.interface"):
        addresses.routable_address("node7", ["127.0.1.1"], None, None)
    has(lo="127.0.1.1", eth0="10.0.0.7", ib0="10.1.0.7")
    assert addresses.routable_address("node7", [], "ib0", None).host == "10.1.0.7"
    with pytest.raises(Failed, match=r"no address on lo.*\n.*eth0 \(10.0.0.7\), ib0"):
        addresses.routable_address("node7", [], "lo", None)


def test_an_engine_that_cannot_read_uuids_gets_indices(machine):
    machine.set_gpus(4)
    with contextlib.closing(Node("here", addresses.loopback(None))) as node:
        assert node.claim_gpus(UUIDS[2:4], [0.9, 0.9], True).devices == [2, 3]


def test_compile_caches_are_on_the_node_unless_the_user_chose(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "LOCAL_DISK", tmp_path)
    own = {"TRITON_CACHE_DIR": "/mine", "XDG_CACHE_HOME": "/home/ann/cache"}
    caches = environment.cache_folders("host", "/nowhere")
    peers = [NodeBinding("10.0.0.1", 1, interface="ib0", caches=caches), NodeBinding("10.0.0.2", 1)]
    env = environment.inherited(own, peers[0], peers, None)
    assert all(env[name] == own.get(name) or Path(env[name]).is_relative_to(tmp_path) for name in environment.CACHES)
    assert (env["TRITON_CACHE_DIR"], env["HF_HOME"]) == ("/mine", "/home/ann/cache/huggingface")
    assert (env["GLOO_SOCKET_IFNAME"], env["NO_PROXY"].split(",")[-2:]) == ("ib0", ["10.0.0.1", "10.0.0.2"])
