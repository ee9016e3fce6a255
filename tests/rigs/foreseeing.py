"""A run of one point in virtual time, with as much of a run folder as the bottleneck is told from."""

import tempfile
from pathlib import Path

from orchestrator.job.provenance import describe_run
from sweeps.prediction.point import predict_point
from sweeps.store.results import Point, Run
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import save_telemetry
from tests.rigs.planning import job_for


def foresee(line, sample_s=0.1):
    job = job_for(f"hardware=h100 model=llama8b dry_run=true {line}")
    config, folder = job.config, RunFolder(Path(tempfile.mkdtemp(dir=".")))
    seen = predict_point(
        job.engine.serving, job.material, config.load, config.load.levels[0], config.slo, None, sample_s
    )
    save_telemetry(folder, 0, seen.readings)
    point = Point(seen.figures, [], seen.counters)
    return Run(folder, describe_run(config, job, "", []), config.slo, [point]), point
