import json
import socket
import threading
from pathlib import Path

import pytest

from tests.rigs.fake_gpus import UUIDS
from tests.rigs.planning import job_for, processes_for, refusal_for


def test_a_run_waits_for_the_last_ones_gpu_memory(machine):
    machine.set_gpus(2, busy=[0, 1])
    engine = machine.engine(vllm="0.33.0", nixl="1.5")
    freed = threading.Timer(1, machine.set_gpus, [2])
    freed.start()
    assert job_for("launcher.gpu_wait_s=3600 engine.check_arguments=false", engine).devices == {"localhost": (0, 1)}
    freed.join()


def test_a_real_run_is_sized_by_the_gpus_found_not_by_the_preset(machine):
    machine.set_gpus(2, "NVIDIA T4", 15360)
    assert "Each NVIDIA T4 needs" in str(refusal_for("hardware=h100", machine.engine(vllm="0.33.0", nixl="1.5")))


def test_a_busy_gpu_and_a_taken_port_are_refused(machine):
    machine.set_gpus(3, busy=[1])
    engine = machine.engine(vllm="0.33.0", nixl="1.5")
    assert "GPU 1 has 1.0 GiB free" in str(refusal_for("topology=2p1d launcher.gpu_wait_s=0", engine))
    assert "GPU 1 has 1.0 GiB free" in job_for(engine).warnings[0]
    assert job_for("launcher.visible_devices=[0,2]", engine).gpus == 2
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is taken" in str(refusal_for(f"engine=sim launcher.port={taken.getsockname()[1]}"))


@pytest.mark.parametrize(
    ("inherited", "chosen", "prefill", "decode"),
    [
        ("4,5,6,7", "null", "4,5", "6,7"),
        ("7, 3,2,1,0", "[0,1,2,3]", "0,1", "2,3"),
        (",".join(UUIDS[2:6]), "null", ",".join(UUIDS[2:4]), ",".join(UUIDS[4:6])),
        (",".join(uuid[:12] for uuid in UUIDS[:5]), "'4,3,2,1'", "4,3", "2,1"),
    ],
    ids=["subset", "narrowed", "uuids", "uuid prefixes"],
)
def test_visible_devices_are_honoured(machine, monkeypatch, inherited, chosen, prefill, decode):
    machine.set_gpus(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    processes = processes_for(f"topology=1p-tp2_1d-tp2 dry_run=true launcher.visible_devices={chosen}")
    assert [processes[name].env["CUDA_VISIBLE_DEVICES"] for name in ("prefill-0", "decode-0")] == [prefill, decode]


@pytest.mark.parametrize(
    ("inherited", "line", "words"),
    [
        ("3", "", "CUDA_VISIBLE_DEVICES lists 1"),
        ("2,3", "launcher.visible_devices=[0,2]", "GPU 0 is outside"),
        ("0,9", "", "no GPU 9"),
        ("", "engine=vllm", "none is visible"),
    ],
)
def test_a_run_never_steps_outside_its_devices(machine, monkeypatch, inherited, line, words):
    machine.set_gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert words in str(refusal_for(line, machine.engine(vllm="0.33.0", nixl="1.5")))


@pytest.mark.parametrize(
    ("matches", "name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "mine", 700),
        (None, "NVIDIA H100 80GB HBM3", 700),
        ("L40S", "NVIDIA H100 80GB HBM3", None),
    ],
)
def test_a_calibrated_profile_keeps_its_rates_unless_it_is_of_another_gpu(machine, matches, name, tflops):
    machine.set_gpus(2)
    Path("conf/hardware").mkdir(parents=True)
    profile = {"name": "mine", "matches": matches, "bf16_tflops": 700, "calibration": {"constants": {"step_s": 0.001}}}
    Path("conf/hardware/mine.yaml").write_text(json.dumps(profile))
    engine = machine.engine(vllm="0.33.0", nixl="1.5")
    hardware = job_for("hardware=mine engine.check_arguments=false", engine).config.hardware
    assert (hardware.name, hardware.bf16_tflops, bool(hardware.calibration.constants)) == (name, tflops, bool(tflops))
    assert job_for("dry_run=true").config.hardware.name == "h100"
