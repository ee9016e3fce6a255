"""A command that is refused ends with status 2, and changes nothing on disk."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from orchestrator import cli
from sweeps.store.run_folder import RunFolder


@pytest.fixture
def refused(capsys):
    def complaint(line):
        assert cli._dispatch(line.split(), SimpleNamespace(deferred=nullcontext)) == 2
        return capsys.readouterr().err

    return complaint


@pytest.mark.parametrize(
    "line", ["topolgy=2p1d", "topology=0p1d", "model=nope", "model=llama70b topology=agg", "-m topology=1p1d,0p1d"]
)
def test_bad_input_gets_a_fix_and_starts_nothing(refused, tmp_path, line):
    assert "Fix: " in refused(line)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("more", ["", "dry_run=true", "-m"])
def test_a_run_folder_is_never_overwritten(refused, more):
    folder = RunFolder.create("run", "", {"status": "done"})
    before = folder.info_file.read_bytes()
    assert "never overwritten" in refused(f"out=run {more}")
    assert [file.read_bytes() for file in folder.path.iterdir()] == [before]
