"""The nodes of a job: how their agents find each other, and the lead's hold on them."""

import contextlib
import queue
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

from engines.process import host_port
from orchestrator.agent.remote import NodeLost, RemoteNode
from orchestrator.agent.rpc import Link
from orchestrator.agent.watch import CHECK_S, THREADS, Signals, Watch
from orchestrator.job.batch import Batch
from orchestrator.job.channel import JOINING
from orchestrator.launchers import launcher_for
from orchestrator.node import ports
from orchestrator.node.addresses import loopback, routable_address
from orchestrator.node.errors import Failed, Stopped
from orchestrator.node.node import Node
from orchestrator.slurm import inside

JOIN_S = 180  # for Python to start from a shared disk, and for that disk to show a new file
CONNECT_S = 10
_ACROSS = "Fix: set launcher.interface to one that joins the nodes, or have the firewall opened between them."


class Cluster:
    def __init__(self, batch: Batch, watch: Watch) -> None:
        self._batch, self._watch = batch, watch
        self._remote: list[RemoteNode] = []
        self._checked_at = time.monotonic()
        self.nodes: list[Node] = []
        """The lead's own is the first."""

    def gather(self, key: bytes) -> None:
        """Returns once every node has joined, and has proved that it reaches every other."""
        batch, launcher = self._batch, self._batch.launcher
        name = launcher_for(launcher).node_name()
        if batch.nodes == 1:
            self.nodes = [Node(name, loopback(launcher.ip_version))]
            return
        self._watch.enter(JOINING)
        own = Node(name, routable_address(name, inside.peers(), launcher.interface, launcher.ip_version))
        with ports.listen(own.facts.address.host) as listener:
            batch.channel.write("lead", {"node": name, "address": listener.getsockname()[:2]})
            self._await_followers(listener, key)
        self.nodes = [own, *cast(list[Node], self._remote)]
        self._watch.checks.append(self.check)
        self._prove_reach()

    @property
    def signalled(self) -> bool:
        return any(node.signalled for node in self._remote)

    def check(self) -> None:
        now, limit_s = time.monotonic(), self._batch.launcher.stall_timeout_s
        was_away, self._checked_at = now - self._checked_at > limit_s / 2, now  # as when Slurm suspends the job
        for node in self._remote:
            if was_away:
                node.forgive_silence()
            node.check(limit_s)
        if self.signalled:
            raise Stopped

    def begin_close(self) -> None:
        for node in self.nodes:
            with contextlib.suppress(Failed):
                node.begin_close()

    def close(self) -> None:
        """Ends the deployment. The nodes stay for the next."""
        self.begin_close()
        for node in self.nodes:
            with contextlib.suppress(Failed):
                node.close()

    def dismiss(self) -> None:
        """Waits for the nodes to remove their images: Slurm ends them all when the lead reports a failure."""

        def leave(node: Node) -> None:
            with contextlib.suppress(Failed):
                node.leave()

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(leave, self.nodes))
        for node in self._remote:
            node.dismiss()

    def _await_followers(self, listener: socket.socket, key: bytes) -> None:
        batch, joined = self._batch, dict[int, RemoteNode]()
        arrivals: queue.SimpleQueue[tuple[int, RemoteNode]] = queue.SimpleQueue()

        def greet(connection: socket.socket) -> None:
            link = Link(connection, key, leads=True)
            try:
                connection.settimeout(CONNECT_S)
                rank, facts = link.receive()
                connection.settimeout(None)
                arrivals.put((rank, RemoteNode(link, facts, follower_log(batch, facts.name))))
            except OSError:  # a stranger, such as a port scanner
                connection.close()

        listener.settimeout(CHECK_S)
        deadline = time.monotonic() + min(JOIN_S, batch.runs[0].job.startup_timeout_s)
        while len(joined) < batch.nodes - 1:
            with contextlib.suppress(TimeoutError):
                threading.Thread(target=greet, args=(listener.accept()[0],), daemon=True).start()
            while not arrivals.empty():
                joined.setdefault(*arrivals.get())
            self._remote = [joined[rank] for rank in sorted(joined)]
            if trouble := batch.channel.read("trouble"):
                raise NodeLost(trouble)
            if time.monotonic() > deadline:
                missing = sorted(set(inside.hostnames()) - {inside.node_name(), *(n.facts.name for n in self._remote)})
                raise NodeLost(
                    f"The node agent on {', '.join(missing)} did not join.\n"
                    f"  Fix: put {batch.root.path} and pdrun's Python environment on a disk that every node mounts."
                )
            self._watch.check()

    def _prove_reach(self) -> None:
        listening = self._watch.map(lambda node: (node.facts.address.host, node.listen()), self.nodes)
        peers = {node.facts.name: address for node, address in zip(self.nodes, listening, strict=True)}
        misses = self._watch.map(lambda node: node.first_unreachable(peers), self.nodes)
        for node, miss in zip(self.nodes, misses, strict=True):
            if miss:
                target = f"{miss[0]} at {host_port(*peers[miss[0]])}"
                raise NodeLost(f"{node.facts.name} cannot reach {target}: {miss[1]}.\n  {_ACROSS}")
        self.close()


def follower_log(batch: Batch, node: str) -> Path:
    return batch.agent_log.with_name(f"agent-{node}.log")


def join(batch: Batch, key: bytes, signals: Signals) -> tuple[Link, Node]:
    """A follower's end of Cluster.gather. Raises Failed or Stopped."""
    name, launcher, deadline = inside.node_name(), batch.launcher, time.monotonic() + JOIN_S
    while not (lead := batch.channel.read("lead")):
        if signals.stop or batch.channel.read("ended"):
            raise Stopped
        if time.monotonic() > deadline:
            raise Failed(f"{name} did not find the lead node's address in {batch.channel.path} within {JOIN_S} s.")
        time.sleep(2 * CHECK_S)
    host, port = lead["address"]
    node = Node(name, routable_address(name, [host], launcher.interface, 6 if ":" in host else 4))
    try:
        link = Link(socket.create_connection((host, port), CONNECT_S), key, leads=False)
        link.socket.settimeout(None)
        link.send(launcher_for(launcher).rank(), node.facts)
    except OSError as error:
        target = f"{lead['node']} at {host_port(host, port)}"
        raise Failed(f"{name} cannot reach {target}: {error.strerror or error}.\n  {_ACROSS}") from None
    return link, node
