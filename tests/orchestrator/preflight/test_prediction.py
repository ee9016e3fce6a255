from pathlib import Path

import pytest

from engines.problems import BadInput
from orchestrator.config.compose import Composer
from orchestrator.preflight.prediction import predicted_job, resolve_for_prediction
from tests.rigs.fake_gpus import script


def predicted(line):
    composer = Composer(line.split())
    return predicted_job(resolve_for_prediction(composer, *composer.jobs()[1][0]).config, [])


def test_a_prediction_spans_nodes_without_asking_slurm_or_heeding_its_rules(machine, tmp_path, monkeypatch):
    script(tmp_path / "machine/bin/sinfo", f"#!/bin/sh\ntouch {tmp_path}/asked\n")
    Path("50%").mkdir()
    monkeypatch.chdir("50%")
    job = predicted("topology=4p-tp2_1d-tp8")
    assert (job.layout.nodes, job.config.hardware.gpus_per_node, job.config.launcher.name) == (2, 8, "local")
    assert not (tmp_path / "asked").exists()


def test_a_cluster_that_the_user_names_gives_the_size_of_a_node(slurm_says):
    slurm_says("sinfo", "gpu*|48|500000|gpu:a100:4|4:00:00|2|old\n")
    assert predicted("topology=4p4d launcher=slurm").layout.nodes == 2


def test_a_prediction_is_refused_for_what_would_refuse_a_run():
    with pytest.raises(BadInput, match="does not fit"):
        predicted("model=llama70b topology=agg")
