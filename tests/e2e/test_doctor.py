import pytest

from tests.rigs.load.scripted_server import scripted_server


@pytest.mark.slow
def test_a_gated_model_fails_and_no_weights_are_asked_for(pdrun, machine, tmp_path):
    machine.set_gpus(2)
    engine = (machine.engine(vllm="0.33.0", nixl="1.5"), "engine.check_arguments=false")
    asked = []
    with scripted_server(get=lambda path: asked.append(path) or (401, {}, {"X-Error-Code": "GatedRepo"})) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        run = pdrun.run("doctor", *engine, "doctor.measure=false", env=env, expect=1)
    assert "is gated" in run.stdout and "HF_TOKEN" in run.stdout
    assert any(path.endswith("config.json") for path in asked) and not any("safetensors" in path for path in asked)
