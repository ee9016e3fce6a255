"""Finding runs, and repeating one from its saved config."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from orchestrator.agent import provision
from sweeps.store.run_folder import RunFolder
from tests.release.released import released_folders
from tests.rigs.planning import VLLM_DRY_RUN, job_for


def saved(folder):
    return json.loads(Path(folder, "run.json").read_text())


def edit(folder, **changes):
    Path(folder, "run.json").write_text(json.dumps(saved(folder) | changes))


@pytest.fixture
def first(answer, monkeypatch):
    Path("team/topology").mkdir(parents=True)
    Path("team/topology/eagle.yaml").write_text("prefill: {workers: 2, max_num_seqs: 7}\ndecode: {workers: 1}\n")
    monkeypatch.setenv("PDRUN_CONFIG_DIR", "team")
    answer(f"{VLLM_DRY_RUN} topology=eagle name=trial 'note=costs 5, \\${{less}} tax'")
    Path("team/topology/eagle.yaml").unlink()
    [folder] = Path("runs").iterdir()
    return folder


def test_a_run_is_listed_and_its_folder_named_for_what_it_holds(first, answer):
    assert "_trial_2p1d_llama8b_vllm_" in first.name
    listed = answer("list")
    assert f"{first}  trial" in listed
    assert "dry_run · llama8b · 2p1d · vllm · h100\n  costs 5, ${less} tax" in listed
    assert "pdrun list runs" in answer("status runs", expect=2)


def test_a_rerun_has_the_saved_config_and_names_what_has_changed(first, answer):
    edit(first, versions={"pandas": "0.1"})
    assert "pandas was 0.1 and is" in answer(f"rerun {first} out=second")
    assert saved("second")["config"] == saved(first)["config"] | {"out": "second"}
    assert saved("second")["rerun_of"] == str(first.resolve())


def test_an_engine_that_only_the_compute_node_can_see_is_compared_there(first, answer, monkeypatch):
    edit(first, versions={"vllm": "0.1.0"})
    assert "Since" not in answer(f"rerun {first} out=second")
    job = job_for(VLLM_DRY_RUN)
    engine = SimpleNamespace(serving=SimpleNamespace(install=SimpleNamespace(versions={"vllm": "0.2.0"})))
    monkeypatch.setattr(provision, "_unpack", lambda *_: None)
    watch = Mock(**{"call.return_value": (replace(job, engine=engine), [])})
    provision._inspected(job, RunFolder(Path("second")), [Mock()], watch)
    assert saved("second")["warnings"] == [f"Since {first.name}, vllm was 0.1.0 and is 0.2.0."]


def test_a_reruns_overrides_go_on_top_and_what_followed_from_them_is_worked_out_again(first, answer):
    answer(f"rerun {first} topology=3p1d workload.isl=6000 out=second")
    config = saved("second")["config"]
    assert (config["topology"]["prefill"]["workers"], config["topology"]["prefill"]["max_num_seqs"]) == (3, 7)
    assert saved("second")["topology"] == "3p1d"
    assert config["model"]["max_len"] > 6000


def test_another_users_folder_needs_a_flag(first, answer):
    edit(first, user="another")
    assert "--trust" in answer(f"rerun {first}", expect=2)
    answer(f"rerun {first} --trust")


def test_released_folders_are_listed_and_repeated(answer, tmp_path):
    folders = released_folders(tmp_path)
    listed = answer(f"list {folders}")
    assert all(word in listed for word in ("plan ·", "comparison ·", "interrupted ·", "predicted ·"))
    answer(f"rerun {folders}/multirun dry_run=true out=again")
    assert saved("again")["runs"] == saved(folders / "multirun")["runs"]
    assert "only reports on runs" in answer(f"rerun {folders}/comparison", expect=2)
