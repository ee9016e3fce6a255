"""What the command does before, or in place of, a launch."""

import pytest

from tests.rigs.planning import PUBLISHED, VLLM_DRY_RUN
from tests.rigs.scripted_server import scripted_server

FP8_70B = "RedHatAI/Meta-Llama-3.1-70B-Instruct-FP8"


def test_a_dry_run_shows_and_writes_the_plan_without_the_network(pdrun):
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    run = pdrun.run(*f"{VLLM_DRY_RUN} {PUBLISHED['70b']}".split(), env=env)
    assert sorted(path.name for path in run.folder.iterdir()) == ["plan.json", "run.json"]
    decode = run.planned("decode-0")
    assert (decode["role"], decode["gpus"], decode["pid"]) == ("decode", [4, 5, 6, 7], None)
    assert f"vllm serve {FP8_70B} --host 127.0.0.1 --port {decode['ports'][0]}" in run.stdout


@pytest.mark.parametrize(
    "line", ["topolgy=2p1d", "topology=0p1d", "model=nope", "model=llama70b topology=agg", "-m topology=1p1d,0p1d"]
)
def test_bad_input_exits_2_and_starts_nothing(pdrun, tmp_path, line):
    assert "Fix: " in pdrun.run(*line.split(), expect=2).stderr
    assert not (tmp_path / "runs").exists()


def test_a_run_folder_is_never_overwritten(pdrun, main_job):
    def contents():
        return {path: path.read_bytes() for path in main_job.folder.rglob("*") if path.is_file()}

    before = contents()
    for more in ([], ["dry_run=true"], ["-m"]):
        assert "never overwritten" in pdrun.run(f"out={main_job.folder}", *more, expect=2).stderr
    assert contents() == before


def test_a_gated_model_names_the_ways_round(pdrun, machine, tmp_path):
    machine.set_gpus(2)
    with scripted_server(get=lambda path: (401, {}, {"X-Error-Code": "GatedRepo"})) as hub:
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        refused = pdrun.run("model=llama8b", machine.engine(vllm="0.33.0", nixl="1.5"), env=env, expect=2)
    for words in ("is gated", "HF_TOKEN", "model=qwen8b", "model.dummy_weights=true"):
        assert words in refused.stderr
    assert not (tmp_path / "runs").exists()
