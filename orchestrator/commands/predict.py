"""`pdrun predict`: the run folder that a run would leave, from the simulator in virtual time."""

from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display, terminal
from orchestrator.commands.common import Multirun, attempt, folder_hint, read_command_line, run_record
from orchestrator.config.schema import Config
from orchestrator.exit_status import of_runs
from orchestrator.interrupts import Interrupts
from orchestrator.job.job import Job
from orchestrator.job.provenance import command_line, now
from orchestrator.preflight.auto import ResolvedConfig
from orchestrator.preflight.prediction import predicted_job
from sweeps.prediction.limits import load_problems, prediction_warnings
from sweeps.store.multirun import close_multirun, members
from sweeps.store.run_folder import RunFolder, out_problems, write_json
from sweeps.store.run_info import Status


def predict(argv: list[str], interrupts: Interrupts) -> int:
    line = read_command_line(argv, is_prediction=lambda _: True)
    folder = _several(line.requests, command_line(["predict", *argv])) if line.multirun else _one(line.requests[0])
    return _publish(folder)


def _job(config: Config, found: list[Problem]) -> Job:
    job = predicted_job(config, found)
    assert job.engine
    assert job.material
    refuse_if_any(load_problems(job.engine.serving, job.material, job.config.load))
    return job


def _one(request: ResolvedConfig) -> RunFolder:
    job = _job(request.config, list(out_problems(request.config.out)))
    info = _describe(request, job, varied=[])
    _announce(job, request.notes)
    folder = RunFolder.create(request.config.out, f"predicted_{folder_hint(info)}", info)
    _fill(folder, job)
    return folder


def _several(requests: list[ResolvedConfig], command: str) -> RunFolder:
    multirun = Multirun(requests)
    jobs = [attempt(_job, request.config, []) for request in requests]
    refusals = [job for job in jobs if isinstance(job, BadInput)]
    if len(refusals) == len(jobs):
        refuse_if_any(problem for refusal in refusals for problem in refusal.problems)
    root = multirun.create("predicted", command, list(map(_describe, requests, jobs, multirun.varied)))
    from reports.publish import write_views

    try:
        for request, job, title, folder in zip(requests, jobs, multirun.titles, members(root), strict=True):
            display.heading(title)
            if isinstance(job, Job):
                _announce(job, request.notes)
                _fill(folder, job)
            else:
                display.failure(f"Skipped: {job}")
            write_views(folder)
    finally:
        close_multirun(root)
    return root


def _publish(folder: RunFolder) -> int:
    """The results come first, since drawing the report takes longer than predicting them."""
    from reports.comparison import load_comparison
    from reports.publish import write_views
    from reports.terminal import print_results

    print_results(display.console(), load_comparison(folder))
    runs = write_views(folder).runs
    display.say(str(folder.report_file))
    return of_runs(runs)


def _describe(request: ResolvedConfig, job: Job | BadInput, varied: list[str]) -> dict[str, Any]:
    info = run_record(request.config, job, command_line(["predict", *request.arguments]), varied)
    return info | {"source": "predicted"} | ({"warnings": _warnings(job)} if isinstance(job, Job) else {})


def _warnings(job: Job) -> list[str]:
    assert job.engine
    assert job.material
    return [*job.warnings, *prediction_warnings(job.engine.serving, job.material)]


def _announce(job: Job, notes: list[str]) -> None:
    assert job.material
    display.say("PREDICTED: no figure of this run is measured, and nothing is launched.", "bold yellow")
    display.notes([*notes, *_warnings(job)])
    display.say(display.deployment(job), "bold")
    display.say(job.material.description)


def _fill(folder: RunFolder, job: Job) -> None:
    from sweeps.prediction.bands import reasons_of
    from sweeps.prediction.sweep import predict_sweep

    config, bands, status = job.config, [], Status.INTERRUPTED
    assert job.engine
    assert job.material
    write_json(folder.plan_file, job.plan().to_json({}))
    sweep = predict_sweep(
        *(folder, job.engine.serving, job.material),
        *(config.load, config.slo, config.telemetry.interval_s),
    )
    try:
        with terminal.step("Predicting") as step:
            for level, band in sweep:
                bands.append(band)
                step.text = f"Predicted {level}"
        status = Status.DONE
    finally:
        reasons = reasons_of(bands)
        folder.update(status=status, ended=now(), error_band_reasons=reasons)
    names = ("ttft_below", "ttft", "tpot", "throughput")
    below, ttft, tpot, pace = (1 + max(getattr(band, name) for band in bands) for name in names)
    widened = f" The bands are widened because {'; '.join(reasons)}." if reasons else ""
    factors = f"{tpot:.2f} on TPOT and {pace:.2f} on throughput, and at {1 / below:.2f} to {ttft:.2f} times the TTFT"
    display.say(f"Expect 80% of measurements within a factor of {factors}.{widened}")
