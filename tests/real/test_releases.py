"""The oldest and the newest supported release of vLLM and of SGLang, against pdrun's GPU plans."""

import shutil
from dataclasses import replace

import pytest

from engines.adapter import Counter
from engines.flags.launch import Addition
from engines.sglang import Sglang
from engines.sglang import dialect as sglang
from engines.sglang import worker as sglang_worker
from engines.vllm import dialect as vllm
from tests.conftest import require
from tests.rigs.command import ROOT
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.releases import PLANS, Release, faults
from tests.rigs.engines.sglang_resolution import resolved

pytestmark = pytest.mark.engine
RELEASES = [
    *(Release("vllm", "{}.{}.0".format(*version)) for version in (vllm.OLDEST, vllm.NEWEST)),
    *(Release("sglang", "{}.{}.{}".format(*version)) for version in (sglang.OLDEST, sglang.NEWEST)),
]


def unpacked(release):
    require((release.folder / "complete").exists(), f"needs {release.folder.name}: run tests/rigs/install/releases")
    return release


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.folder.name)
def test_a_supported_release_has_every_flag_variable_and_metric_of_our_plans(release):
    found, _, commands = faults(unpacked(release))
    assert (found, commands > 40) == ({}, True)


@pytest.mark.slow
def test_what_a_release_has_dropped_is_named(monkeypatch):
    dropped = Addition("It was fast.", flags={"enable-warp-drive": True}, env={"SGLANG_WARP": 1})
    monkeypatch.setattr(sglang_worker, "WORKER", (*sglang_worker.WORKER, dropped))
    monkeypatch.setattr(Sglang, "gauges", {"warp": Counter("sglang:warp_total")})
    monkeypatch.setattr(Sglang, "dialect", classmethod(lambda cls, settings: replace(sglang.SGLANG, whole=())))
    found, *_ = faults(unpacked(RELEASES[-1]))
    assert "--enable-warp-drive" in found.pop("commands that the parser refuses")[0]
    assert list(found.values()) == [["enable-warp-drive"], ["SGLANG_WARP"], ["sglang:warp"], ["log-level"]]


CONFIGS = {
    "llama8b": "meta-llama--Meta-Llama-3.1-8B",
    "llama70b": "meta-llama--Meta-Llama-3.1-70B",
    "qwen397b": "Qwen--Qwen3.5-397B-A17B",
    "deepseek_r1": "deepseek-ai--DeepSeek-R1",
    "nvfp4": "nvidia--DeepSeek-V3.2-NVFP4",
}


@pytest.mark.slow
def test_sglang_resolves_our_plans_to_the_limits_that_predictions_use(tmp_path):
    archive = ROOT.parent / "shared/data/model_configs.tar.gz"
    if not archive.exists():
        pytest.skip("needs the published model configs in ../shared/data")
    shutil.unpack_archive(archive, tmp_path)
    cases = []
    for hardware, model, topology, settings in PLANS:
        stack = Stack("sglang", topology, settings, model=model, hardware=hardware, node_size=None)
        folder = str(tmp_path / "model_configs" / CONFIGS.get(stack.model.quantization, CONFIGS[model]))
        for name in stack.topology.roles:
            process = stack.processes()[f"{name}-0"]
            argv = tuple(folder if word in (stack.model.path, "a/b") else word for word in process.argv)
            cases.append((stack, name, replace(process, argv=argv)))
    found = resolved(unpacked(RELEASES[-1]), [(stack.hardware, process) for stack, _, process in cases])
    assert [said for said in found if isinstance(said, str)] == []
    for (stack, name, _), theirs in zip(cases, found, strict=True):
        ours = stack.adapter.as_launched(name)
        if stack.model.name != "qwen397b":  # SGLang sets more aside for images
            assert theirs["mem_fraction_static"] == pytest.approx(ours.static_memory_fraction, abs=0.015)
        assert theirs["max_running_requests"] == (ours.max_num_seqs and ours.max_num_seqs * theirs["attn_dp_size"])
        if name != "decode" and ours.chunked_prefill:
            assert theirs["chunked_prefill_size"] == ours.max_num_batched_tokens
        if name != "prefill" and not ours.eager:
            assert theirs["cuda_graph_config"]["decode"]["max_bs"] == stack.adapter.graph_batch(name)
