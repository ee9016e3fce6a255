import shlex

import pytest

from tests.rigs.fake_gpus import script


@pytest.fixture
def slurm_says(tmp_path, machine):
    """Puts a stand-in for one of Slurm's commands on PATH. Each prints a notice too."""
    return lambda name, output="", status=0: script(
        tmp_path / "machine/bin" / name,
        f"#!/bin/sh\necho 'notice: 5|A|B' >&2\nprintf %s {shlex.quote(output)} >&{1 + bool(status)}\nexit {status}\n",
    )
