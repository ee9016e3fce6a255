import json
import os

import pytest

from orchestrator.masking import is_secret, masked
from tests.rigs.planning import VLLM_DRY_RUN, processes_for, refusal_for


@pytest.mark.parametrize(
    "line",
    [
        "topology.prefill.env.HF_TOKEN=hunter2",
        "topology.decode.args.api-key=hunter2",
        "workload.headers.Authorization=hunter2",
        "topology.decode.env.https_proxy='http://me:hunter2@proxy'",
        "endpoint=http://me:hunter2@127.0.0.1:1",
    ],
)
def test_a_secret_in_the_config_is_refused_and_not_repeated(line):
    message = str(refusal_for(line))
    assert "export" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "line",
    [
        "topology.prefill.env.HF_AUTH=exported-value",
        "topology.prefill.env.OTHER=hf_" + "a" * 34,
        "'topology.prefill.args.served-as=${oc.env:HF_TOKEN}'",
        "workload.headers.x-id=exported-value",
        "workload.extra_body.users=[{id:exported-value}]",
        "note=exported-value",
        "launcher=slurm launcher.sbatch.comment=exported-value",
        "launcher.container=docker://me:typed-value@host/image",
        "launcher.container=image launcher.container_args=[--password,typed-value]",
        "'launcher.setup=pip config set global.index-url https://me:typed-value@host/simple'",
    ],
)
def test_a_secret_is_found_by_its_value_in_any_string(line, answer, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "exported-value")
    message = answer(f"{VLLM_DRY_RUN} {line}", expect=2)
    assert "looks like a secret" in message
    assert ("-value" in message, "a" * 34 in message, list(tmp_path.iterdir())) == (False, False, [])


def test_a_secret_given_by_reference_is_in_no_file(answer, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ | {"MINE": "exported-value", "PLACE": "/data"})
    references = "'topology.prefill.env.HF_AUTH=${oc.env:MINE}' 'topology.prefill.env.CACHE=${oc.env:PLACE}/cache'"
    shown = answer(f"{VLLM_DRY_RUN} launcher=slurm {references} out=first") + answer("rerun first out=second")
    files = [file.read_text() for file in tmp_path.glob("*/*") if file.is_file()]
    assert "exported-value" not in "".join([shown, *files])
    env = json.loads((tmp_path / "second/run.json").read_text())["config"]["topology"]["prefill"]["env"]
    assert env == {"HF_AUTH": "${oc.env:MINE}", "CACHE": "/data/cache"}
    assert masked("it printed exported-value") == "it printed ***"


def test_a_size_per_token_reaches_the_engine():
    argv = processes_for(VLLM_DRY_RUN, "topology.decode.args.kv-bytes-per-token=1000")["decode-0"].argv
    assert "--kv-bytes-per-token 1000" in " ".join(argv)


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("seconds_per_token", 1e-05, False),
        ("BYTES_PER_TOKEN", "131072", False),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", True, False),
        ("hf-token", "1000abc", True),
        ("hf-token", "12345678901234567890", True),
        ("api-key", 1000, True),
        ("password", 1234, True),
    ],
)
def test_only_a_token_may_be_a_number(name, value, secret):
    assert is_secret(name, value) == secret
