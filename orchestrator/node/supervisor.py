"""The parent of a node's engine processes. When its standard input closes, it ends them and all that they started.

The agent holds the other end of that pipe, so its death, even by SIGKILL, takes the engines with it. If the supervisor
is killed in turn, its orphans fall to the agent.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from engines.process import Process, own_program
from orchestrator.masking import expanded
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


class Supervisor:
    """The agent's end."""

    def __init__(self, scratch: str, env: dict[str, str], stall_timeout_s: float) -> None:
        """env is the whole environment that the processes inherit."""
        adopt_orphans()
        self._scratch, self._remains = scratch, Remains(scratch)
        (orders, self._orders), (self._events, events) = Pipe(duplex=False), Pipe(duplex=False)
        command = (*own_program(__name__), scratch, str(stall_timeout_s))
        with orders, events:
            self._process = subprocess.Popen(
                command, env=env, stdin=orders.fileno(), stdout=events.fileno(), start_new_session=True
            )
        self.pid = self._process.pid
        self._report = Report()

    def start(self, process: Process, log: Path) -> None:
        for name, text in process.files.items():
            file = Path(self._scratch, process.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        self._remains.note(process)
        self._order(process, log)

    def watch_health(self, process: Process) -> None:
        self._order(process, None)

    def report(self) -> Report:
        try:
            while self._events.poll():
                kind, name, value = self._events.recv()
                getattr(self._report, kind)[name] = value
        except EOFError:
            self._report.supervisor_exit = self._process.wait()
        return self._report

    def begin_close(self) -> None:
        self._orders.close()

    def close(self) -> None:
        self.begin_close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSE_S)
        end_descendants()
        if self._process.poll() != 0:
            self._remains.remove()

    def _order(self, process: Process, log: Path | None) -> None:
        """To start it; or with no log, to watch its health."""
        with contextlib.suppress(BrokenPipeError):  # the next report will show that it is gone
            self._orders.send((process, log))


def main() -> None:
    adopt_orphans()
    remains, stalls = Remains(sys.argv[1]), Stalls(float(sys.argv[2]))
    orders, events = Connection(sys.stdin.fileno()), Connection(sys.stdout.fileno())
    children: dict[str, subprocess.Popen[bytes]] = {}
    signalled: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, lambda number, _: signalled.append(number))
    try:
        while not signalled:
            if orders.poll(POLL_S):
                process, log = orders.recv()
                if log is None:
                    stalls.watch_health(process.name, process.url + process.health_path)
                    continue
                remains.note(process)
                if child := _spawn(process, log):
                    children[process.name] = child
                events.send(("pids", process.name, child.pid) if child else ("exits", process.name, NOT_STARTED))
            for name in [name for name, child in children.items() if child.poll() is not None]:
                events.send(("exits", name, children.pop(name).returncode))
            for name, how in stalls.find({name: child.pid for name, child in children.items()}):
                events.send(("stalls", name, how))
    except (EOFError, BrokenPipeError):  # the agent has closed its end, or died
        pass
    finally:
        end_descendants()
        for child in children.values():  # without a subreaper, a group is the only trace of an orphan
            if sys.platform != "linux":
                with contextlib.suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
        remains.remove()
    sys.exit(128 + signalled[0] if signalled else 0)


def _spawn(process: Process, log: Path) -> "subprocess.Popen[bytes] | None":
    program = process.argv[0]
    # As if its environment were activated: engines call tools that are installed beside them, such as ninja.
    beside = [str(Path(program).parent)] if os.sep in program else []
    path = os.pathsep.join([*beside, os.environ.get("PATH", os.defpath)])
    own = {name: expanded(value) for name, value in process.env.items()}
    try:
        with log.open("ab") as output:
            return subprocess.Popen(
                process.argv,
                # A PATH that is meant for the inside of a container must not hide its runtime.
                executable=shutil.which(program, path=process.env.get("PATH", path)) or shutil.which(program),
                env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=die_with_parent,  # in case the agent and the supervisor are killed together
            )
    except (OSError, ValueError) as error:
        with contextlib.suppress(OSError), log.open("a") as text:
            text.write(f"Error: could not start {program}: {error}\n")
        return None
