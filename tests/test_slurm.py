"""The main job on a real Slurm."""

import pytest

from tests.rigs.command import SHORT_SWEEP

pytestmark = pytest.mark.slurm


def test_three_nodes(slurm):
    run = slurm.run("launcher=slurm", "engine=sim", "topology=2p1d", "hardware.gpus_per_node=1", *SHORT_SWEEP)
    assert run.json("run.json")["hosts"] == ["node1", "node2", "node3"]
