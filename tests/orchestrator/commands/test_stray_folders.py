"""A run folder is a record. Nothing in it makes pdrun run a program, or write outside it."""

import json
from pathlib import Path

import pytest

from sweeps.store.run_folder import RunFolder
from tests.release.released import released_folders
from tests.rigs.planning import VLLM_DRY_RUN


@pytest.fixture
def unfinished(tmp_path):
    return RunFolder(released_folders(tmp_path) / "interrupted_multirun")


@pytest.mark.parametrize("change", [{"planned": {"../x": {"status": "pending"}}}, {"runs": ["../killed"]}])
def test_a_member_outside_the_folder_is_refused(unfinished, answer, change):
    before = {
        file: file.read_bytes() for file in unfinished.path.parent.glob("*/run.json") if file != unfinished.info_file
    }
    unfinished.update(**change)
    assert "not a folder inside it" in answer(f"resume {unfinished.path}", expect=2)
    assert {file: file.read_bytes() for file in before} == before
    assert not (unfinished.path.parent / "x").exists()


def test_a_link_that_leads_outside_is_refused(unfinished, answer, tmp_path):
    (unfinished.path / "0_agg/figures").symlink_to(tmp_path)
    assert "leads out of the run folder" in answer(f"resume {unfinished.path}", expect=2)


def test_resume_runs_no_program_of_another_users_without_a_flag(unfinished, answer):
    program = Path("program")
    program.write_text("#!/bin/sh\ntouch $0.ran\n")
    program.chmod(0o755)
    member = RunFolder(unfinished.path / "0_agg")
    config = member.info()["config"]
    config["engine"] |= {"python": str(program.absolute()), "_target_": "engines.vllm.Vllm"}
    member.update(user="another", config=config)
    assert "add --trust" in answer(f"resume {unfinished.path}", expect=2)
    assert not Path("program.ran").exists()


@pytest.mark.parametrize("hashed", [True, False])
def test_resume_refuses_an_input_file_that_has_changed(answer, hashed):
    Path("t.csv").write_text("timestamp,isl,osl\n0,100,8\n2000,100,8\n")
    answer("topology=agg workload.trace=t.csv dry_run=true out=run")
    folder = RunFolder(Path("run"))
    info = folder.info() | {"status": "interrupted"}
    folder.replace({key: value for key, value in info.items() if hashed or key != "inputs"})
    folder.points_file.write_text("[]")
    Path("t.csv").write_text("timestamp,isl,osl\n0,20,4\n2000,20,4\n")
    assert "t.csv: it has changed" in answer("resume run", expect=2)


@pytest.mark.parametrize("name", ["job.sbatch", "verdict.json", "figures"])
def test_no_file_of_the_users_is_overwritten(answer, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("MINE")
    assert name in answer(f"{VLLM_DRY_RUN} launcher=slurm out=mine", expect=2)
    assert Path("mine", name).read_text() == "MINE"


@pytest.mark.parametrize("command", ["status", "resume", "stop", "logs"])
@pytest.mark.parametrize("content", [{}, {"status": "done", "runs": None}, {"status": "done", "hosts": [1]}])
def test_a_damaged_record_is_named(answer, command, content):
    Path("run.json").write_text(json.dumps({"format_version": 1} | content))
    assert "run.json: not as pdrun wrote it" in answer(f"{command} .", expect=2)
