"""Runs the pdrun command as a user does, and looks for what it leaves behind."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PDRUN = Path(sys.executable).with_name("pdrun")
CAPTURES = ROOT / "tests/data/vllm"
SHORT_SWEEP = ("workload.isl=64", "workload.osl=4", "load.concurrency=[1,2]", "load.min_requests=2")


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Invocation:
    def __init__(self, argv, cwd, env):
        self.cwd, self._mark = cwd, uuid.uuid4().hex
        self._stdout, self._stderr = (cwd / f".{self._mark}.{name}" for name in ("out", "err"))
        self._seen = set()
        self.out = next((cwd / word[4:] for word in reversed(argv) if str(word).startswith("out=")), None)
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            environment = os.environ | env | {"PDRUN_TEST_MARK": self._mark}
            self.process = subprocess.Popen(
                argv, cwd=cwd, env=environment, stdout=stdout, stderr=stderr, start_new_session=True
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def status(self):
        return self.process.returncode

    @property
    def folder(self):
        return self.out or Path(self.stdout.splitlines()[-1]).parent

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def summary(self):
        with (self.folder / "summary.csv").open() as file:
            return list(csv.DictReader(file))

    def planned(self, name):
        return next(process for process in self.json("plan.json")["processes"] if process["name"] == name)

    def wait_for(self, pattern, timeout_s=60):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.stdout, re.M)
            assert match or not ended, self.stdout + self.stderr
            return match

        match = wait_until(found, timeout_s)
        with contextlib.suppress(psutil.Error):  # vLLM overwrites its environment, and the mark with it
            self._seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        return match

    def url(self, timeout_s=60):
        return self.wait_for(r"^(http://\S+)/v1$", timeout_s)[1]

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self, timeout_s=120):
        self.process.wait(timeout_s)
        assert "Traceback" not in self.stderr, self.stderr
        return self

    def leftovers(self):
        marked = (
            p
            for p in psutil.process_iter(["environ"])
            if (p.info["environ"] or {}).get("PDRUN_TEST_MARK") == self._mark
        )
        return list(filter(is_alive, self._seen | set(marked)))


class Pdrun(contextlib.AbstractContextManager):
    """Fails the test if any of its invocations left a process."""

    def __init__(self, cwd, program=None, prefix=()):
        self._cwd, self._command = cwd, (*prefix, program or PDRUN)
        self._invocations = []

    def start(self, *args, env=None):
        self._invocations.append(Invocation([*self._command, *args], self._cwd, env or {}))
        return self._invocations[-1]

    def run(self, *args, env=None, expect=0, timeout_s=120):
        invocation = self.start(*args, env=env).finish(timeout_s)
        assert invocation.status == expect, invocation.stdout + invocation.stderr
        assert not invocation.leftovers()
        return invocation

    def interrupt_all(self):
        for invocation in self._invocations:
            if invocation.process.poll() is None:
                invocation.ctrl_c()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    invocation.process.wait(60)

    def __exit__(self, *error):
        self.interrupt_all()
        left = [process for invocation in self._invocations for process in invocation.leftovers()]
        for process in left:
            process.kill()
        assert not left
