"""The oldest and the newest supported release of vLLM and of SGLang, against pdrun's GPU plans."""

from dataclasses import replace

import pytest

from engines.adapter import Counter
from engines.flags.launch import Addition
from engines.sglang import Sglang
from engines.sglang import dialect as sglang
from engines.sglang import worker as sglang_worker
from engines.vllm import dialect as vllm
from tests.conftest import require
from tests.rigs.engines.releases import Release, faults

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
