"""A node that another agent leads: the lead's stand-in for it, and the loop that serves that stand-in."""

import contextlib
import copy
import queue
import select
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.agent.rpc import Link
from orchestrator.agent.watch import CHECK_S, Signals
from orchestrator.node.errors import Failed
from orchestrator.node.node import Node, NodeFacts
from orchestrator.node.supervisor import Report

HEARTBEAT_S = 1
CALL_TIMEOUT_S = 90


class NodeLost(Failed):
    """No later run of the batch can work either."""


class RemoteNode:
    """Has Node's methods. They may be called from several threads."""

    def __init__(self, link: Link, facts: NodeFacts, log: Path) -> None:
        self.facts, self.signalled = facts, False
        self._link, self._log = link, log
        self._report, self._heard_at, self._gone = Report(), time.monotonic(), False
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._calling = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def report(self) -> Report:
        return self._report

    def check(self, silence_s: float = float("inf")) -> None:
        if self._gone:
            raise self._lost("died, or lost its network")
        if time.monotonic() - self._heard_at > silence_s + HEARTBEAT_S:
            raise self._lost(f"has been silent for launcher.stall_timeout_s={silence_s:g}")

    def forgive_silence(self) -> None:
        self._heard_at = time.monotonic()

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self._link.send("dismiss", ())

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._calling:
            self.check()
            with contextlib.suppress(OSError):  # the listener will find that too
                self._link.send(method, arguments)
            for _ in range(round(CALL_TIMEOUT_S / CHECK_S)):
                with contextlib.suppress(queue.Empty):
                    reply = self._replies.get(timeout=CHECK_S)
                    break
                self.check()
            else:
                raise self._lost(f"did not answer within {CALL_TIMEOUT_S} s")
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                message, self._heard_at = self._link.receive(), time.monotonic()
                if message:  # an empty one is a heartbeat
                    self._report, self.signalled, replies = message
                    for reply in replies:
                        self._replies.put(reply)
        self._gone = True

    def _lost(self, what: str) -> NodeLost:
        self._gone = True
        return NodeLost(f"The node agent on {self.facts.name} {what}.\n  Log: {self._log}")


def follow(link: Link, node: Node, signals: Signals) -> bool:
    """Obeys the lead, even after a signal, so that it can end the run in order. False if the lead went away."""
    told: tuple[Report, bool] = (Report(), False)
    threading.Thread(target=_beat, args=(link,), daemon=True).start()
    try:
        while True:
            replies = []
            if select.select([link.socket], [], [], CHECK_S)[0]:
                method, arguments = link.receive()
                if method == "dismiss":
                    return True
                replies = [_outcome(node, method, arguments)]
            if (state := (node.report(), bool(signals.stop))) != told or replies:
                told = copy.deepcopy(state)
                link.send(*told, replies)
    except OSError as error:
        print(f"The lead agent is gone: {error}")
        return False
    finally:
        node.leave()


def _outcome(node: Node, method: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return getattr(node, method)(*arguments)
    except OSError as error:
        return Failed(f"On {node.facts.name}: {error}")
    except Exception as error:
        return error


def _beat(link: Link) -> None:
    with contextlib.suppress(OSError):
        while True:
            time.sleep(HEARTBEAT_S)
            link.send()
