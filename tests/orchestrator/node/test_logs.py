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


@pytest.mark.parametrize(
    "harmless",
    [
        "(APIServer pid=7) WARNING 12-25 10:00:00 [system_utils.py:301] or OSError: [Errno 24] Too many open files",
        "[2026-12-25 10:00:00] INFO model.py:20: Ignore import error when loading x: ImportError: no flash_attn",
        "/x/torch/cuda/__init__.py:63: UserWarning: Can't initialize NVML: RuntimeError: no driver",
        "[W1225 10:00:00.1 socket.cpp:755] [c10d] error: Address already in use",
    ],
)
def test_the_cause_leads_and_not_a_warning_that_quotes_an_error(harmless, tmp_path):
    lines = [
        harmless,
        "(APIServer pid=7) RuntimeError: Engine core initialization failed. See root cause above.",
        "(EngineCore pid=8) ERROR 12-25 [core.py:1] ValueError: Unknown backend FLASH_ATN; set INFO logging for more",
    ]
    _, first, second, _ = diagnose("It died.", lines, tmp_path).splitlines()
    assert (first[:31], second[:16]) == ("  | ValueError: Unknown backend", "  | RuntimeError")


def test_an_error_that_a_worker_long_outlived_is_not_the_cause(tmp_path):
    lines = ["ValueError: a bad request", *['INFO: "POST /v1/completions HTTP/1.1" 200 OK'] * 200]
    assert "bad request" not in diagnose("It was killed.", lines, tmp_path)
