import contextlib
import os
from dataclasses import replace
from pathlib import Path

from engines.process import file_path
from engines.vllm import Vllm
from orchestrator import display
from orchestrator.node.addresses import loopback
from orchestrator.node.node import Node
from sweeps.store.run_folder import RunFolder
from tests.rigs.command import wait_until
from tests.rigs.planning import VLLM_DRY_RUN, job_for


class ConfiguredByFiles(Vllm):
    def processes(self, workers, network):
        for process in super().processes(workers, network):
            argv = ("sh", "-c", f'cat "$(cat {file_path("index")})" "$ROLE"')
            files = {"index": file_path("sub/role.yaml"), "sub/role.yaml": f"role: {process.role}\n"}
            yield replace(process, argv=argv, env={"ROLE": file_path("sub/role.yaml")}, files=files)


def job_with_files(line=""):
    job = job_for(f"{VLLM_DRY_RUN} {line}")
    return replace(job, engine=ConfiguredByFiles(job.engine.serving))


def test_each_process_reads_its_own_files_and_they_go_with_the_deployment(tmp_path):
    with contextlib.closing(Node("localhost", loopback(None))) as node:
        binding = node.reserve(16, None, f"pdrun-{os.getpid()}")
        node.open(binding, [binding], None, 60)
        for worker in job_with_files().plan({"localhost": binding}).workers:
            node.start(worker, tmp_path / f"{worker.role}.log")
        wait_until(lambda: len(node.report().exits) == 2)
    for role in ("prefill", "decode"):
        assert (tmp_path / f"{role}.log").read_text() == f"role: {role}\n" * 2
    assert not Path(binding.scratch).exists()


def test_a_dry_run_shows_the_files_in_a_folder_that_the_container_mounts(monkeypatch):
    shown, job = [], job_with_files("launcher.container=image")
    monkeypatch.setattr(display, "verbatim", shown.append)
    plan = job.plan(folder=RunFolder(Path("/run")))
    display.plan(job, plan)
    assert "# decode-0's file sub/role.yaml\nrole: decode" in shown[0]
    assert "ROLE=/tmp/pdrun-XXXXXXXX/decode-0/sub/role.yaml" in shown[0]
    assert "--mount=type=bind,source=/tmp/pdrun-XXXXXXXX,destination=/tmp/pdrun-XXXXXXXX" in plan.workers[1].argv
