"""What the tests of SGLang share."""

import os
import shutil

from tests.conftest import require
from tests.rigs.command import ROOT

CAPTURES = ROOT / "tests/data/sglang"
DRY_RUN = "engine=sglang hardware=h100 dry_run=true"
EXPERTS = "model=deepseek_r1 hardware.memory_gib=400"


def sglang_python():
    return _interpreter("PDRUN_TEST_SGLANG_PYTHON", ".venv-sglang", "install/sglang-cpu")


def router_python():
    return _interpreter("PDRUN_TEST_SGLANG_ROUTER_PYTHON", ".venv-sglang-router", "install/sglang-router")


def _interpreter(variable, folder, script):
    python = shutil.which(os.environ.get(variable) or ROOT / folder / "bin/python")
    return require(python, f"needs the real thing: run tests/rigs/{script}")
