import getpass
import json
import os
import resource
from pathlib import Path

import psutil
import pytest

from engines.hardware import Hardware
from engines.hf_config import dummy_llama_files
from engines.problems import BadInput
from orchestrator.commands.doctor.command import doctor
from orchestrator.commands.doctor.machine import fabric_findings
from orchestrator.facts import nvml
from tests.rigs.fake_gpus import UUIDS
from tests.rigs.planning import job_for

DUMMY = "model.dummy_weights=true"
# Importing it gives the reply of a probe on the GPUs that it was given.
ANSWERING_TORCH = """
import json, os
assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
first, *peers = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
rates = {"matmul_tflops": 687.3, "memory_gb_s": 3012.0, "copy_gb_s": 1500.0, "host_copy_gb_s": 52.0}
uuid = UUIDS[int(first) + SHIFT] if first.isdigit() else first
gpu = {"name": "NVIDIA H100 80GB HBM3", "uuid": uuid[4:], "memory_gib": 79.19}
rates |= {"peer_copy_gb_s": 371.0} if peers else {}
print(json.dumps({"torch": "2.9", "dtype": "bfloat16", "rates": rates, **gpu}), flush=True)
os._exit(0)
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def check(capsys):
    def run(*arguments, expect=0):
        status, said = doctor(list(arguments), None), capsys.readouterr().out
        assert status == expect, said
        return said

    return run


def engine_with_torch(machine, source=ANSWERING_TORCH, shift=0):
    override = machine.engine(vllm="0.33.0", nixl="1.5", torch="2.9")
    torch = Path(override.partition("=")[2]).parents[1] / "site/torch/__init__.py"
    torch.write_text(f"UUIDS, SHIFT = {UUIDS}, {shift}\n{source}")
    return override, "engine.check_arguments=false", DUMMY


def test_a_machine_without_gpus_is_well_for_the_simulator(check):
    said = check("doctor.measure=false")
    assert "No GPU is visible" in said and "(simulated) passes preflight" in said and "All is well" in said
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    "argument", ["topology=2p0d", "doctor.name=../x", "doctor.name=h100", slow("doctor.nam=x"), slow("-m")]
)
def test_bad_input_is_refused_before_any_check(argument, capsys):
    with pytest.raises(BadInput):
        doctor([argument], None)
    assert not capsys.readouterr().out


def test_gpus_without_an_engine_fail_with_the_install_hint(check, machine):
    machine.set_gpus(2)
    said = check(machine.engine(), DUMMY, expect=1)
    assert "vLLM is not installed" in said and "pip install 'vllm" in said and "1 check failed" in said


def test_a_held_gpu_is_named_with_its_holder_and_not_measured(check, machine):
    machine.set_gpus(3, busy=[0])
    machine.set_activity(utilisation=90, holders=[(0, os.getpid(), 70 * 1024), (0, 2**22 + 1, 512)])
    said = check(*engine_with_torch(machine))
    holder = f"{psutil.Process().name()} of {getpass.getuser()} (pid {os.getpid()}) with 70.0 GiB"
    assert f"held by {holder}, pid 4194305 with 0.5 GiB" in said
    assert "GPU 0 has 1.0 GiB free" in said and "vllm 0.33.0" in said and "Driver 580.65.06" in said
    assert f"Timed NVIDIA H100 80GB HBM3 ({UUIDS[1][4:]})" in said


def test_nvml_finds_a_gpu_by_index_and_by_uuid(machine):
    machine.set_gpus(2)
    machine.set_activity(utilisation=85, watts=None, holders=[(1, 7, 2048)])
    busy = {"utilisation": 0.85, "power_w": None, "memory_gib": 2.0}
    assert nvml.sample([1, UUIDS[1], 5, UUIDS[9]]) == [{"gpu": 1} | busy, {"gpu": UUIDS[1]} | busy]


@pytest.mark.parametrize(("devices", "link_gb_s"), [slow("[2,3]", 371), pytest.param(UUIDS[2], 0.85 * 450, id="uuid")])
def test_a_gpus_profile_is_picked_up_by_name_and_by_auto(check, machine, devices, link_gb_s):
    machine.set_gpus(4)
    said = check(*engine_with_torch(machine), "topology=agg", f"launcher.visible_devices={devices}")
    assert UUIDS[2][4:] in said.partition("Timed")[2] and "Wrote conf/hardware/h100-measured.yaml" in said
    for line in ("engine=sim hardware=h100-measured", "engine=sim"):
        hardware = job_for(line).config.hardware
        assert (hardware.name, hardware.rates, hardware.memory_gib) == ("h100-measured", "measured", 79.1)
        assert (hardware.bf16_tflops, hardware.memory_gb_s) == (687, 3010)
        assert hardware.link_gb_s == pytest.approx(link_gb_s, abs=1)


def test_a_profile_is_replaced_only_when_asked(check, machine):
    machine.set_gpus(2)
    file, arguments = Path("conf/hardware/mine.yaml"), (*engine_with_torch(machine), "doctor.name=mine")
    file.parent.mkdir(parents=True)
    file.write_text("name: mine\n")
    assert "doctor.overwrite=true" in check(*arguments)
    assert file.read_text() == "name: mine\n"
    check(*arguments, "doctor.overwrite=true")
    assert "bf16_tflops: 687\n" in file.read_text()


@pytest.mark.parametrize(
    ("torch", "words"),
    [
        ({"shift": 1}, "give launcher.visible_devices as UUIDs"),
        slow({"source": "raise OSError('libcudart.so.13: cannot open')"}, "libcudart.so.13: cannot open"),
        slow({"source": "import os; os._exit(9)"}, "ended with status 9"),
    ],
)
def test_a_probe_that_fails_or_opens_another_gpu_writes_no_profile(check, machine, torch, words):
    machine.set_gpus(2)
    assert words in check(*engine_with_torch(machine, **torch), expect=1)
    assert not Path("conf").exists()


def test_low_limits_come_with_their_fixes(check, machine, monkeypatch):
    machine.set_gpus(2)
    limits = {resource.RLIMIT_NOFILE: 256, resource.RLIMIT_MEMLOCK: 2**16}
    monkeypatch.setattr(resource, "getrlimit", lambda limit: (limits[limit],) * 2)
    said = check(*engine_with_torch(machine), "doctor.measure=false", "load.concurrency=500", expect=1)
    for words in ("Open files: 256", "--ulimit nofile", "Locked memory: 64 KiB", "memlock=-1", "500 users need"):
        assert words in said


def test_a_folder_that_lacks_its_weights_fails(check, machine):
    machine.set_gpus(2)
    Path("model").mkdir()
    shape = job_for("model=llama8b engine=sim").config.model.shape
    Path("model/config.json").write_text(json.dumps(dummy_llama_files(shape)["config.json"]))
    arguments = (*engine_with_torch(machine)[:2], "model.path=./model", "doctor.measure=false")
    assert "lacks some or all of its weights" in check(*arguments, expect=1)
    Path("model/model.safetensors").touch()
    assert "holds all the weights" in check(*arguments)


def test_nvlink_between_nodes_needs_an_imex_channel(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.commands.doctor.machine.IMEX_CHANNELS", tmp_path)
    rack = Hardware(multi_node_nvlink=True)
    assert [finding.outcome for finding in fabric_findings(rack, on_login_node=False)] == ["warning"]
    (tmp_path / "channel0").touch()
    assert [finding.outcome for finding in fabric_findings(rack, on_login_node=False)] == ["ok"]


def test_an_unsupported_query_is_no_error_with_old_bindings(machine, monkeypatch):
    machine.set_gpus(1)
    machine.set_activity(watts=None)
    monkeypatch.delattr("pynvml.NVMLLibraryMismatchError", raising=False)
    assert nvml.sample([0])[0]["power_w"] is None
