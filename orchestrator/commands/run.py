"""`pdrun`, `pdrun -m` and `pdrun serve`: check every run, make their folders, and have them carried out."""

from operator import attrgetter
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.config.checks import config_problems
from orchestrator.config.compose import Composer
from orchestrator.config.schema import Config
from orchestrator.exit_status import BAD_INPUT, DONE
from orchestrator.facts.gpus import Gpu, detect_gpus
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import PendingRun
from orchestrator.job.job import Job
from orchestrator.job.provenance import command_line, describe_run, now
from orchestrator.launch.follow import batches_of, run_all, with_weights
from orchestrator.launch.sharing import share_deployments
from orchestrator.preflight.auto import ResolvedConfig, resolve_auto
from orchestrator.preflight.checks import preflight
from sweeps.store.multirun import create_members
from sweeps.store.run_folder import RunFolder, file_name, out_problems, write_json

_FOR_ALL_RUNS = ("out", "dry_run", "launcher.name", "launcher.detach", "launcher.parallel_jobs")


def serve(argv: list[str], interrupts: Interrupts) -> int:
    return run(argv, interrupts, serve=True)


def run(argv: list[str], interrupts: Interrupts, serve: bool = False) -> int:
    composer = Composer(argv)
    if composer.show_hydra_output():
        return DONE
    multirun, composed = composer.jobs()
    gpus = detect_gpus()
    requests = [resolve_auto(composer, overrides, config, gpus) for overrides, config in composed]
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


def _single(request: ResolvedConfig, gpus: list[Gpu], serve: bool, interrupts: Interrupts) -> int:
    job = preflight(request.config, gpus, serve, list(out_problems(request.config.out)))
    display.announce(job, request.notes)
    job = with_weights(job)
    with interrupts.deferred():
        info = _describe(request, job, varied=[])
        folder = RunFolder.create(request.config.out, f"{info['topology']}_{info['model']}", info)
        runs = [PendingRun(job, folder)]
        return _dry_run(folder, runs) if job.config.dry_run else run_all(folder, runs, interrupts)


def _multirun(requests: list[ResolvedConfig], command: str, gpus: list[Gpu], interrupts: Interrupts) -> int:
    """A run that is refused or fails does not stop the others, and appears in the report with its cause."""
    first = requests[0].config
    for key in _FOR_ALL_RUNS:
        if len({attrgetter(key)(request.config) for request in requests}) > 1:
            raise BadInput(Problem("--multirun", f"{key} applies to the whole multirun.", "give it one value."))
    # A malformed config is a slip in the command, and must not be written to a run folder: it may hold a secret.
    refuse_if_any([*out_problems(first.out), *(p for request in requests for p in config_problems(request.config))])
    shared = set.intersection(*(set(request.arguments) for request in requests))
    varied = [[word.lstrip("+") for word in request.arguments if word not in shared] for request in requests]
    titles = [f"Run {index + 1} of {len(requests)}: {' '.join(words)}" for index, words in enumerate(varied)]
    jobs, refusals = check_all({index: request.config for index, request in enumerate(requests)}, gpus)
    if not jobs:
        refuse_if_any(problem for refusal in refusals.values() for problem in refusal.problems)
    for index, refusal in refusals.items():
        display.failure(f"Skipped: {titles[index]}\n{refusal}")

    names = [
        file_name("_".join([str(i), *(word.partition("=")[2] for word in words)])) for i, words in enumerate(varied)
    ]
    planned = {
        names[index]: _describe(request, jobs[index][1] if index in jobs else None, varied[index])
        | ({"status": "refused", "error": str(refusals[index])} if index in refusals else {})
        for index, request in enumerate(requests)
    }
    info = {"status": "dry_run" if first.dry_run else "running", "command": command, "started": now()}
    with interrupts.deferred():
        root = RunFolder.create(first.out, "multirun", info | {"runs": [], "planned": planned})
        create_members(root)
        runs = [
            PendingRun(job, RunFolder(root.path / names[index]), deployment, titles[index], requests[index].notes)
            for index, (deployment, job) in jobs.items()
        ]
        display.overview(runs, len(refusals))
        if first.dry_run:
            return max(_dry_run(root, runs), BAD_INPUT if refusals else DONE)
        return run_all(root, runs, interrupts)


def check_all(configs: dict[int, Config], gpus: list[Gpu]) -> tuple[dict[int, tuple[int, Job]], dict[int, BadInput]]:
    """The jobs, each with the number of its deployment, and the refusals. No download begins until all are checked."""
    jobs: dict[int, Job] = {}
    refusals: dict[int, BadInput] = {}
    for index, config in configs.items():
        try:
            jobs[index] = preflight(config, gpus, serve=False, found=[])
        except BadInput as error:
            refusals[index] = error
    for index in list(jobs):
        try:
            jobs[index] = with_weights(jobs[index])
        except BadInput as error:
            refusals[index] = error
            del jobs[index]
    shared = share_deployments([configs[index] for index in jobs], list(jobs.values()))
    return dict(zip(jobs, shared, strict=True)), dict(sorted(refusals.items()))


def _describe(request: ResolvedConfig, job: Job | None, varied: list[str]) -> dict[str, Any]:
    command = command_line(["serve", *request.arguments] if job and job.serve else request.arguments)
    return describe_run(job.config if job else request.config, job, command, varied)


def _dry_run(root: RunFolder, runs: list[PendingRun]) -> int:
    for run in runs:
        if run.title:
            display.heading(run.title)
            display.announce(run.job, run.notes)
        plan = run.job.plan(folder=run.folder)
        write_json(run.folder.plan_file, plan.to_json({}))
        display.plan(run.job, plan)
    if runs[0].job.config.launcher.on_slurm:
        from orchestrator.slurm.sbatch import executor_for

        for batch in batches_of(root, runs):
            script = executor_for(batch).script
            (batch.runs[0].folder.path / "job.sbatch").write_text(script)
            display.script(batch, script)
    display.say(f"Dry run{' of the simulator' if runs[0].job.simulated else ''}: nothing was started.")
    display.say(str(runs[0].folder.plan_file if runs[0].folder == root else root.path))
    return DONE
