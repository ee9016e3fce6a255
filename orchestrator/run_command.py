"""`pdrun`, `pdrun -m` and `pdrun serve`: check every run, then carry them out one after another."""

from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.config.auto import settle
from orchestrator.config.checks import config_problems
from orchestrator.config.compose import Composer
from orchestrator.config.schema import Config
from orchestrator.facts import hub
from orchestrator.facts.gpus import Gpu, detect_gpus
from orchestrator.interrupts import Interrupts
from orchestrator.job import Job
from orchestrator.launch.channel import Channel
from orchestrator.plan import PLACEHOLDER_BINDINGS
from orchestrator.preflight import preflight
from orchestrator.provenance import command_line, describe_run, now
from sweeps.run_folder import RunFolder, file_name, out_problems, write_json

DONE, FAILED, BAD_INPUT, INVALID = 0, 1, 2, 3


@dataclass(frozen=True)
class _Request:
    """One run as the user asked for it."""

    config: Config
    overrides: list[str]
    notes: list[str]


def run(argv: list[str], serve: bool, interrupts: Interrupts) -> int:
    composer = Composer(argv)
    if composer.show_hydra_output():
        return DONE
    multirun, composed = composer.jobs()
    gpus = detect_gpus()
    notes = [settle(composer, config, gpus) for _, config in composed]
    if composer.args.cfg:
        composer.print_config(composed[0][1])
        return DONE
    requests = [_request(composer, *job, note) for job, note in zip(composed, notes, strict=True)]
    if not multirun:
        return _single(requests[0], gpus, serve, interrupts)
    if serve:
        raise BadInput(
            Problem("--multirun", "serve keeps one deployment up.", "remove -m, and give one value per key.")
        )
    return _multirun(requests, command_line(argv), gpus, interrupts)


def _request(composer: Composer, overrides: list[str], composed: DictConfig, notes: list[str]) -> _Request:
    name = ["--config-name", composer.args.config_name] if composer.args.config_name else []
    folders = [f"--config-dir={folder}" for folder in composer.user_folders]
    return _Request(composer.to_object(composed), [*name, *folders, *overrides], notes)


def _single(request: _Request, gpus: list[Gpu], serve: bool, interrupts: Interrupts) -> int:
    job = preflight(request.config, gpus, serve, list(out_problems(request.config.out)))
    display.announce(job, request.notes)
    job = _with_weights(job)
    with interrupts.deferred():
        folder = _carry_out(job, request, request.config.out, [], interrupts)
        if job.config.dry_run:
            return DONE
        if serve:
            return display.serve_ended(folder)
        return _conclude(folder)


def _multirun(requests: list[_Request], command: str, gpus: list[Gpu], interrupts: Interrupts) -> int:
    """A run that is refused or fails does not stop the others, and appears in the report with its cause."""
    first = requests[0].config
    if any(request.config.out != first.out or request.config.dry_run != first.dry_run for request in requests):
        raise BadInput(Problem("--multirun", "out and dry_run apply to the whole multirun.", "give each one value."))
    # A malformed config is a slip in the command, and must not be written to a run folder: it may hold a secret.
    refuse_if_any([*out_problems(first.out), *(p for request in requests for p in config_problems(request.config))])
    checked = [_check(request, gpus) for request in requests]
    if not any(isinstance(job, Job) for job in checked):
        refuse_if_any(problem for error in checked if isinstance(error, BadInput) for problem in error.problems)

    shared = set.intersection(*(set(request.overrides) for request in requests))
    info = {"status": "running", "command": command, "started": now(), "runs": []}
    members: list[str] = []
    with interrupts.deferred():
        parent = RunFolder.create(first.out, "multirun", info)
        for index, (request, job) in enumerate(zip(requests, checked, strict=True)):
            if interrupts.received:
                break
            varied = [override.lstrip("+") for override in request.overrides if override not in shared]
            out = parent.path / file_name("_".join([str(index), *(word.partition("=")[2] for word in varied)]))
            display.heading(f"Run {index + 1} of {len(requests)}: {' '.join(varied)}")
            members.append(out.name)
            if isinstance(job, Job):
                display.announce(job, request.notes)
                _carry_out(job, request, out, varied, interrupts, joins=(parent, members))
            else:
                display.failure(f"Refused: {job}")
                refused = describe_run(request.config, None, command_line(request.overrides), varied)
                RunFolder.create(out, "", refused | {"status": "refused", "error": str(job)})
                parent.update(runs=members)
        parent.update(status="interrupted" if interrupts.received else "dry_run" if first.dry_run else "done")
        if first.dry_run:
            return DONE if all(isinstance(job, Job) for job in checked) else BAD_INPUT
        return _conclude(parent)


def _check(request: _Request, gpus: list[Gpu]) -> Job | BadInput:
    try:
        return _with_weights(preflight(request.config, gpus, serve=False, found=[]))
    except BadInput as error:
        return error


def _with_weights(job: Job) -> Job:
    """Downloads them once, so that every role is given the same folder."""
    model = job.config.model
    if job.engine is None or job.simulated or job.config.dry_run or hub.needs_no_files(model):
        return job
    return _loading_from(job, hub.fetch(model))


def _loading_from(job: Job, weights: str) -> Job:
    assert job.engine
    return replace(job, engine=type(job.engine)(replace(job.engine.serving, weights=weights)))


def _carry_out(
    job: Job,
    request: _Request,
    out: str | Path | None,
    varied: list[str],
    interrupts: Interrupts,
    joins: tuple[RunFolder, list[str]] | None = None,
) -> RunFolder:
    config = job.config
    # The command names what `auto` chose, so that it repeats this run on any machine.
    chosen = [f"engine={config.engine.name}"] if config.engine.name in ("sim", "vllm") and job.engine else []
    unspoken = [word for word in chosen if not any(override.startswith("engine=") for override in request.overrides)]
    info = describe_run(config, job, command_line(["serve"] * job.serve + request.overrides + unspoken), varied)
    folder = RunFolder.create(out, f"{info['topology']}_{info['model']}", info)
    if joins:
        joins[0].update(runs=joins[1])
    plan = job.plan(PLACEHOLDER_BINDINGS)
    if config.dry_run or not plan.processes:
        write_json(folder.plan_file, plan.to_json({}))
    if config.dry_run:
        display.dry_run(job, plan, folder)
        return folder

    from orchestrator.launch.submit import launch
    from orchestrator.live import following

    if job.engine and not job.simulated and hub.needs_no_files(config.model):
        job = _loading_from(job, hub.write_dummy_model(config.model, Channel(folder).path / "model"))
    with following(job, plan, folder) as show:
        launch(job, folder, interrupts, show)
    folder.update(ended=now())
    return folder


def _conclude(folder: RunFolder) -> int:
    from orchestrator.report_command import publish

    runs = publish(folder)
    if any(run.info["status"] != "done" for run in runs):
        return FAILED
    return DONE if all(point.figures["valid"] for run in runs for point in run.points) else INVALID
