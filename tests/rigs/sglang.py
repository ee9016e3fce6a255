"""What the tests of SGLang share."""

import os
import shutil

from engines.process import Front
from orchestrator.placement import lay_out, place
from orchestrator.plan import make_plan, placeholder_bindings
from tests.conftest import require
from tests.rigs.command import ROOT

CAPTURES = ROOT / "tests/data/sglang"
DRY_RUN = "engine=sglang hardware=h100 dry_run=true"
EXPERTS = "model=deepseek_r1 hardware.memory_gib=400"


def on_nodes(engine):
    """Its processes, on as many nodes of 8 GPUs as they need."""
    layout = lay_out(engine.serving.topology, 8)
    devices = {f"node{index}": range(8) for index in range(layout.nodes)}
    workers = place(engine.serving.topology, layout, devices)
    return make_plan(engine, workers, placeholder_bindings(devices), Front()).processes


def sglang_python():
    return _interpreter("PDRUN_TEST_SGLANG_PYTHON", ".venv-sglang", "install-sglang-cpu")


def router_python():
    return _interpreter("PDRUN_TEST_SGLANG_ROUTER_PYTHON", ".venv-sglang-router", "install-sglang-router")


def _interpreter(variable, folder, script):
    python = shutil.which(os.environ.get(variable) or ROOT / folder / "bin/python")
    return require(python, f"needs the real thing: run tests/rigs/{script}")
