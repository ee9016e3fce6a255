"""What the command does before, or in place of, a launch."""

from tests.rigs.load.scripted_server import scripted_server
from tests.rigs.planning import PUBLISHED, VLLM_DRY_RUN

FP8_70B = "RedHatAI/Meta-Llama-3.1-70B-Instruct-FP8"


def test_a_dry_run_shows_and_writes_the_plan_without_the_network(pdrun):
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    run = pdrun.run(*f"{VLLM_DRY_RUN} {PUBLISHED['70b']}".split(), env=env)
    assert sorted(path.name for path in run.folder.iterdir()) == ["plan.json", "run.json"]
    decode = run.planned("decode-0")
    assert (decode["role"], decode["gpus"], decode["pid"]) == ("decode", [4, 5, 6, 7], None)
    assert f"vllm serve {FP8_70B} --host 127.0.0.1 --port {decode['ports'][0]}" in run.stdout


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
