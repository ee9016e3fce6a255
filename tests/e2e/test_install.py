"""pdrun as users get it: installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from uv import find_uv_bin

from tests.conftest import require
from tests.rigs.command import ROOT, SHORT_SWEEP, Pdrun


def call(*argv):
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_main_job(tmp_path, source):
    uv, python = find_uv_bin(), tmp_path / "venv/bin/python"
    if source == "wheel":
        call(uv, "build", "--python", sys.executable, "--out-dir", "dist", ROOT)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        require(shutil.which("git") and (ROOT / ".git").exists(), "needs git, and a checkout")
        requirement = f"git+{ROOT.as_uri()}"
    call(uv, "venv", "--python", sys.executable, "venv")
    call(uv, "pip", "install", "--python", python, "--no-deps", requirement)
    # The dependencies are borrowed from this environment. Its own .pth file, which points at the checkout, is not read.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import conf; print(conf.__file__)").startswith(str(site))
    with Pdrun(tmp_path, python.with_name("pdrun")) as pdrun:
        run = pdrun.run("topology=2p1d", "model=llama8b", *SHORT_SWEEP)
    assert [row["valid"] for row in run.summary()] == ["True", "True"]
