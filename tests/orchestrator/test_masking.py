import pytest

from orchestrator.masking import is_secret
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
