"""Workers that are one MPI task per GPU, with real Open MPI."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.conftest import require
from tests.rigs.command import ROOT, is_alive
from tests.rigs.launching.images import launcher_with_image, path_with_apptainer
from tests.rigs.launching.mpi_engine import ENV, NO_MPI, OVERRIDES, PYTHON
from tests.rigs.workers.stub_worker import started_with

pytestmark = pytest.mark.engine
ENV = ENV | {"PYTHONPATH": str(ROOT)}
TWO_NODES = ("topology=agg-tp4", "hardware.gpus_per_node=2")


@pytest.fixture(scope="module", autouse=True)
def open_mpi():
    require(subprocess.run(["sh", "-c", f"command -v mpirun && {PYTHON} -c 'import mpi4py'"]).returncode == 0, NO_MPI)


def kill_a_rank(run, ranks):
    processes = [psutil.Process(rank["pid"]) for rank in ranks]
    os.kill(ranks[-1]["pid"], signal.SIGKILL)
    assert (run.finish().status, "Error: agg-0 " in run.stderr) == (1, True), run.stderr
    assert (list(filter(is_alive, processes)), run.leftovers()) == ([], [])


@pytest.mark.slurm
@pytest.mark.parametrize("contained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_worker_spans_two_nodes_with_their_own_gpus_and_ends_with_any_rank(slurm, tmp_path, contained):
    slurm.cluster.hold("--nodelist=node2", "--gres=gpu:3")
    launcher = launcher_with_image(tmp_path, "slurm") if contained else "launcher=slurm"
    env = ENV | {"PATH": path_with_apptainer()} if contained else ENV
    run = slurm.start("serve", *OVERRIDES, *TWO_NODES, launcher, "launcher.sbatch.exclude=node3", env=env)
    run.url()
    ranks = started_with(run, "agg-0")
    assert [(rank["rank"], rank["node"], rank["gpus"], rank["contained"]) for rank in ranks] == [
        (0, "node1", "0,1", contained),
        (1, "node1", "0,1", contained),
        (2, "node2", "3,4", contained),
        (3, "node2", "3,4", contained),
    ]
    kill_a_rank(run, ranks)


@pytest.mark.parametrize("contained", [False, True])
def test_local_workers_each_have_their_own_ranks_and_end_with_any_rank(pdrun, tmp_path, contained):
    mounts = ["/etc/openmpi:ro"]
    launcher = launcher_with_image(tmp_path, "local", mounts) if contained else "launcher=local"
    env = ENV | {"PATH": path_with_apptainer()} if contained else ENV
    run = pdrun.start("serve", *OVERRIDES, "topology=2agg-tp2", launcher, env=env)
    run.url()
    first, second = (started_with(run, name) for name in ("agg-0", "agg-1"))
    seen = [(rank["rank"], rank["gpus"], rank["contained"]) for rank in first + second]
    assert seen == [(rank, gpus, contained) for gpus in ("0,1", "2,3") for rank in (0, 1)]
    kill_a_rank(run, second + first)
