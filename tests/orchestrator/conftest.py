import contextlib
import shlex
from types import SimpleNamespace

import pytest

from orchestrator import cli
from tests.rigs.fake_gpus import script


@pytest.fixture
def slurm_says(tmp_path, machine):
    """Puts a stand-in for one of Slurm's commands on PATH. Each prints a notice too."""
    return lambda name, output="", status=0: script(
        tmp_path / "machine/bin" / name,
        f"#!/bin/sh\necho 'notice: 5|A|B' >&2\nprintf %s {shlex.quote(output)} >&{1 + bool(status)}\nexit {status}\n",
    )


@pytest.fixture
def answer(capsys):
    """The command in the test's own process. Gives its output, or its error."""

    interrupts = SimpleNamespace(deferred=contextlib.nullcontext, received=0)

    def run(line, expect=0):
        try:
            status = cli._dispatch(shlex.split(line), interrupts)
        except SystemExit as answered:
            status = answered.code
        printed = capsys.readouterr()
        assert status == expect, printed
        return printed.err if expect else printed.out

    return run
