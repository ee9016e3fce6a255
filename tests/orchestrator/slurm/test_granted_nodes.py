from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.agent.provision import _findings
from orchestrator.node.errors import Failed
from orchestrator.node.node import Claim
from tests.rigs.planning import job_for


def test_nodes_with_different_gpus_fail_the_run_unless_it_is_forced():
    job = job_for("launcher=slurm dry_run=true hardware=h200 topology=2agg-tp8")
    nodes = [SimpleNamespace(facts=SimpleNamespace(name=name, locked_memory=None)) for name in ("a", "b")]
    claims = [Claim([0], ["NVIDIA H200"]), Claim([0], ["NVIDIA L40S"])]
    with pytest.raises(Failed, match=r"NVIDIA H200 and NVIDIA L40S.*\n.*launcher.gpu_type"):
        _findings(job, {"warnings": []}, nodes, claims)
    forced = replace(job, config=replace(job.config, force=True))
    assert _findings(forced, {"warnings": []}, nodes, claims)["hardware"] == "NVIDIA H200 and NVIDIA L40S"
