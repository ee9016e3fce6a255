import pytest

from engines.vllm import Vllm
from orchestrator.node.logs import diagnose, tail
from tests.rigs.command import CAPTURES


def test_an_unknown_failure_is_shown_by_its_error_lines():
    too_small, port_in_use = CAPTURES / "startup-kv-too-small.txt", CAPTURES / "startup-port-in-use.txt"
    assert "ValueError: To serve at least one request" in diagnose("It died.", tail(too_small), too_small)
    assert "Errno 98" in diagnose("It died.", tail(port_in_use), port_in_use, Vllm.symptoms)


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "gpu_memory_utilization"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "launcher.mem"),
        ("OSError: [Errno 98] Address already in use", "port"),
        ("huggingface_hub.errors.GatedRepoError: 401 Client Error.", "HF_TOKEN"),
        ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)", "launcher.interface"),
        ("torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients.", "launcher.interface"),
        ("KVTransferError: Request 7 timed out after 300.0s in KVPoll.Bootstrapping", "UCX_NET_DEVICES"),
    ],
)
def test_a_known_cause_comes_with_the_setting_to_change(line, setting, tmp_path):
    *_, quoted, fix, _ = diagnose("It died.", ["loading", line, "RuntimeError: see above"], tmp_path).splitlines()
    assert (quoted, setting in fix) == (f"  | {line}", True)
