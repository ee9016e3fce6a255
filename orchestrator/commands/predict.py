"""`pdrun predict`: the run folder that a run would leave, from the simulator in virtual time."""

from typing import TYPE_CHECKING, Any

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.config.checks import config_problems
from orchestrator.config.compose import Composer
from orchestrator.exit_status import DONE, FAILED, INVALID
from orchestrator.interrupts import Interrupts
from orchestrator.job.job import Job
from orchestrator.job.provenance import command_line, describe_run, now
from orchestrator.preflight.auto import ResolvedConfig
from orchestrator.preflight.prediction import predicted_job, resolve_for_prediction
from sweeps.prediction.limits import prediction_warnings
from sweeps.store.multirun import PENDING, close_multirun, create_members, members
from sweeps.store.run_folder import RunFolder, file_name, out_problems, write_json

if TYPE_CHECKING:
    from sweeps.store.results import Run


def predict(argv: list[str], interrupts: Interrupts) -> int:
    composer = Composer(argv)
    if composer.show_hydra_output():
        return DONE
    multirun, composed = composer.jobs()
    requests = [resolve_for_prediction(composer, overrides, config) for overrides, config in composed]
    if composer.args.cfg:
        composer.print_config(composed[0][1])
        return DONE
    runs = _several(requests, command_line(["predict", *argv])) if multirun else _one(requests[0])
    if any(run.info["status"] != "done" for run in runs):
        return FAILED
    return DONE if all(point.figures["valid"] for run in runs for point in run.points) else INVALID


def _one(request: ResolvedConfig) -> list["Run"]:
    job = predicted_job(request.config, list(out_problems(request.config.out)))
    info = _describe(request, job, varied=[])
    _announce(job, request.notes)
    folder = RunFolder.create(request.config.out, f"predicted_{info['topology']}_{info['model']}", info)
    _fill(folder, job)
    return _publish(folder)


def _several(requests: list[ResolvedConfig], command: str) -> list["Run"]:
    """A run that is refused does not stop the others, and appears in the report with its cause."""
    out = requests[0].config.out
    if any(request.config.out != out for request in requests):
        raise BadInput(Problem("--multirun", "out applies to the whole multirun.", "give it one value."))
    # A malformed config must not be written to a run folder: it may hold a secret.
    refuse_if_any([*out_problems(out), *(p for request in requests for p in config_problems(request.config))])
    shared = set.intersection(*(set(request.arguments) for request in requests))
    planned: dict[str, dict[str, Any]] = {}
    jobs: dict[int, Job] = {}
    problems: list[Problem] = []
    for index, request in enumerate(requests):
        varied = [word.lstrip("+") for word in request.arguments if word not in shared]
        name = file_name("_".join([str(index), *(word.partition("=")[2] for word in varied)]))
        try:
            jobs[index] = predicted_job(request.config, [])
            planned[name] = _describe(request, jobs[index], varied)
        except BadInput as refusal:
            problems += refusal.problems
            planned[name] = _describe(request, None, varied) | {"status": "refused", "error": str(refusal)}
    if not jobs:
        refuse_if_any(problems)
    root = RunFolder.create(out, "predicted", {"status": "running", "command": command, "started": now()})
    root.update(runs=[], planned=planned)
    create_members(root)
    from reports.publish import write_views

    try:
        for index, (folder, info) in enumerate(zip(members(root), planned.values(), strict=True)):
            display.heading(f"Run {index + 1} of {len(requests)}: {' '.join(info['varied'])}")
            if index in jobs:
                _announce(jobs[index], requests[index].notes)
                _fill(folder, jobs[index])
            else:
                display.failure(f"Skipped: {info['error']}")
            write_views(folder)
    finally:
        close_multirun(root)
    return _publish(root)


def _publish(folder: RunFolder) -> list["Run"]:
    """The results come first, since drawing the report takes longer than predicting them."""
    from reports.comparison import load_comparison
    from reports.publish import write_views
    from reports.terminal import print_results

    print_results(display.console(), load_comparison(folder))
    runs = write_views(folder).runs
    display.say(str(folder.report_file))
    return runs


def _describe(request: ResolvedConfig, job: Job | None, varied: list[str]) -> dict[str, Any]:
    info = describe_run(
        job.config if job else request.config, job, command_line(["predict", *request.arguments]), varied
    )
    return info | {"status": PENDING, "source": "predicted", "warnings": _warnings(job) if job else []}


def _warnings(job: Job) -> list[str]:
    assert job.engine
    assert job.material
    return [*job.warnings, *prediction_warnings(job.engine.serving, job.material)]


def _announce(job: Job, notes: list[str]) -> None:
    config = job.config
    assert job.material
    display.say("PREDICTED: no figure of this run is measured, and nothing is launched.", "bold yellow")
    for note in [*notes, *_warnings(job)]:
        display.say(f"Note: {note}", "yellow")
    hardware = "the CPU" if config.hardware.is_cpu else f"{job.gpus} x {config.hardware.name}"
    display.say(f"{config.topology.label} of {config.model.name} with {config.engine.name} on {hardware}", "bold")
    display.say(job.material.description)


def _fill(folder: RunFolder, job: Job) -> None:
    from sweeps.prediction.sweep import predict_sweep

    config, bands, status = job.config, [], "interrupted"
    assert job.engine
    assert job.material
    write_json(folder.plan_file, job.plan().to_json({}))
    sweep = predict_sweep(
        *(folder, job.engine.serving, job.engine.stack, job.material),
        *(config.load, config.slo, config.telemetry.interval_s),
    )
    try:
        with display.console().status("Predicting") as spinner:
            for level, band in sweep:
                bands.append(band)
                spinner.update(f"Predicted {level}")
        status = "done"
    finally:
        reasons = list(dict.fromkeys(reason for band in bands for reason in band.reasons))
        folder.update(status=status, ended=now(), error_band_reasons=reasons)
    ttft, tpot = (1 + max(getattr(band, latency) for band in bands) for latency in ("ttft", "tpot"))
    widened = f" The bands are widened because {'; '.join(reasons)}." if reasons else ""
    display.say(f"Expect 4 in 5 measurements within a factor of {ttft:.2f} on TTFT and {tpot:.2f} on TPOT.{widened}")
