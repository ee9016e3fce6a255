"""The parent of a node's engine processes. When its standard input closes, it ends them and all that they started.

The agent holds the other end of that pipe, so its death, even by SIGKILL, takes the engines with it. If the supervisor
is killed in turn, its orphans fall to the agent.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines.process import Process, own_program
from orchestrator.node.cleanup import Remains
from orchestrator.node.process_tree import GRACE_S, KILL_WAIT_S, adopt_orphans, die_with_parent, end_descendants
from orchestrator.node.stalls import Stalls

POLL_S = 0.02
NOT_STARTED = 127
CLOSE_S = GRACE_S + KILL_WAIT_S


@dataclass
class Report:
    """By process."""

    pids: dict[str, int] = field(default_factory=dict)
    exits: dict[str, int] = field(default_factory=dict)
    stalls: dict[str, str] = field(default_factory=dict)
    supervisor_exit: int | None = None


class _Lines:
    """JSON messages from a pipe, without blocking."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._partial = descriptor, b""
        self.closed = False

    def read(self, timeout_s: float) -> list[dict[str, Any]]:
        if self.closed or not select.select([self._descriptor], [], [], timeout_s)[0]:
            return []
        data = os.read(self._descriptor, 1 << 20)
        self.closed = not data
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(line) for line in lines]


class Supervisor:
    """The agent's end."""

    def __init__(self, scratch: str, env: dict[str, str], stall_timeout_s: float) -> None:
        """env is the whole environment that the processes inherit."""
        adopt_orphans()
        self._scratch, self._remains = scratch, Remains(scratch)
        self._process = subprocess.Popen(
            (*own_program(__name__), scratch, str(stall_timeout_s)),
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._events = self._process.stdin, _Lines(self._process.stdout.fileno())
        self.pid = self._process.pid
        self._report = Report()

    def start(self, process: Process, log: Path) -> None:
        for name, text in process.files.items():
            file = Path(self._scratch, process.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        remains = (process.ipc_keys, process.shm_patterns, process.cleanup)
        self._remains.note(*remains)
        self._order(name=process.name, argv=process.argv, env=process.env, log=str(log), remains=remains)

    def watch_health(self, process: Process) -> None:
        self._order(name=process.name, health=process.url + process.health_path)

    def report(self) -> Report:
        for event in self._events.read(0):
            getattr(self._report, event["kind"])[event["name"]] = event["value"]
        if self._events.closed:
            self._report.supervisor_exit = self._process.wait()
        return self._report

    def begin_close(self) -> None:
        with contextlib.suppress(OSError):
            self._orders.close()

    def close(self) -> None:
        self.begin_close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSE_S)
        end_descendants()
        if self._process.poll() != 0:
            self._remains.remove()

    def _order(self, **order: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # the next report will show that it is gone
            self._orders.write(json.dumps(order).encode() + b"\n")
            self._orders.flush()


def main() -> None:
    adopt_orphans()
    remains, stalls, orders = Remains(sys.argv[1]), Stalls(float(sys.argv[2])), _Lines(sys.stdin.fileno())
    children: dict[str, subprocess.Popen[bytes]] = {}
    signalled: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, lambda number, _: signalled.append(number))
    try:
        while not orders.closed and not signalled:
            for order in orders.read(POLL_S):
                if "health" in order:
                    stalls.watch_health(order["name"], order["health"])
                    continue
                remains.note(*order.pop("remains"))
                if child := _spawn(**order):
                    children[order["name"]] = child
            for name in [name for name, child in children.items() if child.poll() is not None]:
                _tell("exits", name, children.pop(name).returncode)
            for name, how in stalls.find({name: child.pid for name, child in children.items()}):
                _tell("stalls", name, how)
    finally:
        end_descendants()
        for child in children.values():  # without a subreaper, a group is the only trace of an orphan
            if sys.platform != "linux":
                with contextlib.suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
        remains.remove()
    sys.exit(128 + signalled[0] if signalled else 0)


def _spawn(name: str, argv: list[str], env: dict[str, str], log: str) -> "subprocess.Popen[bytes] | None":
    # As if its environment were activated: engines call tools that are installed beside them, such as ninja.
    beside = [str(Path(argv[0]).parent)] if os.sep in argv[0] else []
    path = os.pathsep.join([*beside, os.environ.get("PATH", os.defpath)])
    try:
        with Path(log).open("ab") as output:
            child = subprocess.Popen(
                argv,
                env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=die_with_parent,  # in case the agent and the supervisor are killed together
            )
    except (OSError, ValueError) as error:
        with contextlib.suppress(OSError), Path(log).open("a") as text:
            text.write(f"Error: could not start {argv[0]}: {error}\n")
        _tell("exits", name, NOT_STARTED)
        return None
    _tell("pids", name, child.pid)
    return child


def _tell(kind: str, name: str, value: int | str) -> None:
    with contextlib.suppress(BrokenPipeError):  # the agent is gone, which the next read will show
        os.write(sys.stdout.fileno(), json.dumps({"kind": kind, "name": name, "value": value}).encode() + b"\n")
