"""`pdrun`, `pdrun -m` and `pdrun serve`: check every run, then carry them out one after another."""

from dataclasses import replace
from pathlib import Path

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.config.auto import Request, settle
from orchestrator.config.checks import config_problems
from orchestrator.config.compose import Composer
from orchestrator.exit_status import BAD_INPUT, DONE, FAILED, INVALID
from orchestrator.facts import hub
from orchestrator.facts.gpus import Gpu, detect_gpus
from orchestrator.interrupts import Interrupts
from orchestrator.job import Job
from orchestrator.launch.channel import Channel
from orchestrator.preflight import preflight
from orchestrator.provenance import command_line, describe_run, now
from sweeps.run_folder import RunFolder, file_name, out_problems, write_json


def serve(argv: list[str], interrupts: Interrupts) -> int:
    return run(argv, interrupts, serve=True)


def run(argv: list[str], interrupts: Interrupts, serve: bool = False) -> int:
    composer = Composer(argv)
    if composer.show_hydra_output():
        return DONE
    multirun, composed = composer.jobs()
    gpus = detect_gpus()
    requests = [settle(composer, overrides, config, gpus) for overrides, config in composed]
    if composer.args.cfg:
        composer.print_config(composed[0][1])
        return DONE
    if not multirun:
        return _single(requests[0], gpus, serve, interrupts)
    if serve:
        raise BadInput(
            Problem("--multirun", "serve keeps one deployment up.", "remove -m, and give one value per key.")
        )
    return _multirun(requests, command_line(argv), gpus, interrupts)


def _single(request: Request, gpus: list[Gpu], serve: bool, interrupts: Interrupts) -> int:
    job = preflight(request.config, gpus, serve, list(out_problems(request.config.out)))
    display.announce(job, request.notes)
    job = _with_weights(job)
    with interrupts.deferred():
        folder = _create_folder(request, job, request.config.out, varied=[])
        _carry_out(job, folder, interrupts)
        if job.config.dry_run:
            return DONE
        if serve:
            display.say(f"Stopped. The logs are in {folder.log_file('agent').parent}")
            return FAILED if folder.info()["status"] == "failed" else DONE
        return _conclude(folder)


def _multirun(requests: list[Request], command: str, gpus: list[Gpu], interrupts: Interrupts) -> int:
    """A run that is refused or fails does not stop the others, and appears in the report with its cause."""
    first = requests[0].config
    if any(request.config.out != first.out or request.config.dry_run != first.dry_run for request in requests):
        raise BadInput(Problem("--multirun", "out and dry_run apply to the whole multirun.", "give each one value."))
    # A malformed config is a slip in the command, and must not be written to a run folder: it may hold a secret.
    refuse_if_any([*out_problems(first.out), *(p for request in requests for p in config_problems(request.config))])
    checked = [_check(request, gpus) for request in requests]
    refusals = [outcome for outcome in checked if isinstance(outcome, BadInput)]
    if len(refusals) == len(checked):
        refuse_if_any(problem for refusal in refusals for problem in refusal.problems)

    shared = set.intersection(*(set(request.arguments) for request in requests))
    with interrupts.deferred():
        parent = RunFolder.create(
            first.out, "multirun", {"status": "running", "command": command, "started": now(), "runs": []}
        )
        for index, (request, outcome) in enumerate(zip(requests, checked, strict=True)):
            if interrupts.received:
                display.say(f"Interrupted: {len(requests) - index} of the {len(requests)} runs were not started.")
                break
            varied = [argument.lstrip("+") for argument in request.arguments if argument not in shared]
            name = file_name("_".join([str(index), *(argument.partition("=")[2] for argument in varied)]))
            display.heading(f"Run {index + 1} of {len(requests)}: {' '.join(varied)}")
            folder = _create_folder(request, outcome if isinstance(outcome, Job) else None, parent.path / name, varied)
            parent.update(runs=[*parent.info()["runs"], name])
            if isinstance(outcome, Job):
                display.announce(outcome, request.notes)
                _carry_out(outcome, folder, interrupts)
            else:
                display.failure(f"Refused: {outcome}")
                folder.update(status="refused", error=str(outcome))
            if not first.dry_run:
                from orchestrator.report_command import write_views

                write_views(folder)
        parent.update(status="interrupted" if interrupts.received else "dry_run" if first.dry_run else "done")
        if first.dry_run:
            return BAD_INPUT if refusals else DONE
        return _conclude(parent)


def _check(request: Request, gpus: list[Gpu]) -> Job | BadInput:
    try:
        return _with_weights(preflight(request.config, gpus, serve=False, found=[]))
    except BadInput as error:
        return error


def _with_weights(job: Job) -> Job:
    """Downloads them once, so that every role is given the same folder."""
    model = job.config.model
    files = job.engine.needs(job.config.engine).model_files if job.engine else "none"
    if files == "none" or job.config.dry_run or hub.needs_no_files(model):
        return job
    return _loading_from(job, hub.fetch(replace(model, dummy_weights=True) if files == "tokenizer" else model))


def _loading_from(job: Job, weights: str) -> Job:
    assert job.engine
    return replace(job, engine=type(job.engine)(replace(job.engine.serving, weights=weights)))


def _create_folder(request: Request, job: Job | None, out: str | Path | None, varied: list[str]) -> RunFolder:
    command = command_line(["serve", *request.arguments] if job and job.serve else request.arguments)
    info = describe_run(job.config if job else request.config, job, command, varied)
    return RunFolder.create(out, f"{info['topology']}_{info['model']}", info)


def _carry_out(job: Job, folder: RunFolder, interrupts: Interrupts) -> None:
    plan = job.plan()
    if job.config.dry_run or job.endpoint:  # otherwise the agent writes it, with the real ports
        write_json(folder.plan_file, plan.to_json({}))
    if job.config.dry_run:
        display.dry_run(job, plan, folder)
        return

    from orchestrator.launch.submit import launch
    from orchestrator.live import following

    if (
        job.engine
        and job.engine.needs(job.config.engine).model_files != "none"
        and hub.needs_no_files(job.config.model)
    ):
        job = _loading_from(job, hub.write_dummy_model(job.config.model, Channel(folder).path / "model"))
    with following(job, plan, folder) as show:
        launch(job, folder, interrupts, show)
    folder.update(ended=now())


def _conclude(folder: RunFolder) -> int:
    from orchestrator.report_command import publish

    runs = publish(folder)
    if any(run.info["status"] != "done" for run in runs):
        return FAILED
    return DONE if all(point.figures["valid"] for run in runs for point in run.points) else INVALID
