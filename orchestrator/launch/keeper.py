"""The parent of a node's engine processes. When its standard input closes, it ends them and all that they started.

The agent holds the other end of that pipe, so its death, even by SIGKILL, takes the engines with it. If the keeper
is killed in turn, its orphans fall to the agent.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from engines.process import Process, own_program
from orchestrator.launch.family import adopt_orphans, end_descendants

POLL_S = 0.02
NOT_STARTED = 127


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


class Keeper:
    """The agent's end."""

    def __init__(self) -> None:
        adopt_orphans()
        self._process = subprocess.Popen(
            own_program(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._events = self._process.stdin, _Lines(self._process.stdout.fileno())
        self.pid = self._process.pid
        self.pids: dict[str, int] = {}
        self.exits: dict[str, int] = {}

    def start(self, process: Process, log: Path) -> None:
        order = {"name": process.name, "argv": process.argv, "env": process.env, "log": str(log)}
        self._orders.write(json.dumps(order).encode() + b"\n")
        self._orders.flush()

    def poll(self) -> None:
        """Brings pids and exits up to date."""
        for event in self._events.read(0):
            if "pid" in event:
                self.pids[event["name"]] = event["pid"]
            else:
                self.exits[event["name"]] = event["exit"]
        if self._events.closed:
            self.exits.setdefault("agent", self._process.wait())

    def __enter__(self) -> "Keeper":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with contextlib.suppress(OSError):
            self._orders.close()
        self._process.wait()
        end_descendants()


def main() -> None:
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    orders = _Lines(sys.stdin.fileno())
    children: dict[str, subprocess.Popen[bytes]] = {}
    try:
        while not orders.closed:
            for order in orders.read(POLL_S):
                if child := _spawn(**order):
                    children[order["name"]] = child
            for name in [name for name, child in children.items() if child.poll() is not None]:
                _tell(name=name, exit=children.pop(name).returncode)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_descendants()
        for child in children.values():  # without a subreaper, a group is the only trace of an orphan
            if sys.platform != "linux":
                with contextlib.suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)


def _spawn(name: str, argv: list[str], env: dict[str, str], log: str) -> "subprocess.Popen[bytes] | None":
    # As if its environment were activated: engines call tools that are installed beside them, such as ninja.
    path = os.pathsep.join([str(Path(argv[0]).parent), os.environ.get("PATH", os.defpath)])
    with Path(log).open("ab") as output:
        try:
            child = subprocess.Popen(
                argv,
                env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            output.write(f"Error: could not start {argv[0]}: {error}\n".encode())
            output.flush()
            _tell(name=name, exit=NOT_STARTED)
            return None
    _tell(name=name, pid=child.pid)
    return child


def _tell(**event: Any) -> None:
    with contextlib.suppress(BrokenPipeError):  # the agent is gone, which the next read will show
        os.write(sys.stdout.fileno(), json.dumps(event).encode() + b"\n")
