import pytest

from orchestrator import api


def test_run_returns_the_commands_folder_or_raises_its_error(tmp_path, capsys):
    results = api.run("-m", "topology=2p1d,agg", "dry_run=true", "out=a b")
    assert (results.folder, results.exit_status, results.info["2p1d"]["gpus"]) == (tmp_path / "a b", 0, 3)
    assert "nothing was started" in capsys.readouterr().out
    with pytest.raises(api.RunError, match="no prefill worker") as refusal:
        api.run("topology=0p1d", quiet=True)
    assert (refusal.value.exit_status, refusal.value.results) == (2, None)
