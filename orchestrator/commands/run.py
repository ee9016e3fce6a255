"""`pdrun`, `pdrun -m` and `pdrun serve`: check every run, make their folders, and have them carried out."""

from engines.problems import BadInput, refuse_if_any
from orchestrator import display
from orchestrator.commands.common import Multirun, attempt, folder_hint, read_command_line, run_record
from orchestrator.config.schema import Config
from orchestrator.exit_status import BAD_INPUT, DONE
from orchestrator.facts.gpus import Gpu
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import PendingRun
from orchestrator.job.job import Job
from orchestrator.job.provenance import command_line
from orchestrator.launch.awaiting import await_served
from orchestrator.launch.follow import batches_of, run_all, with_weights
from orchestrator.launch.sharing import share_deployments
from orchestrator.launchers import launcher_for
from orchestrator.preflight.auto import ResolvedConfig
from orchestrator.preflight.checks import preflight
from orchestrator.terminal import step
from sweeps.store.multirun import members
from sweeps.store.run_folder import RunFolder, out_problems, write_json

_FOR_ALL_RUNS = ("dry_run", "launcher.name", "launcher.detach", "launcher.parallel_jobs")


def serve(argv: list[str], interrupts: Interrupts) -> int:
    return run(argv, interrupts, serve=True)


def run(argv: list[str], interrupts: Interrupts, serve: bool = False) -> int:
    line = read_command_line(argv, "serve keeps one deployment up." if serve else "")
    await_served(request.config for request in line.requests)
    if line.multirun:
        return _multirun(line.requests, command_line(argv), line.gpus, interrupts)
    return _single(line.requests[0], line.gpus, serve, interrupts)


def _single(request: ResolvedConfig, gpus: list[Gpu], serve: bool, interrupts: Interrupts) -> int:
    job = preflight(request.config, gpus, serve, list(out_problems(request.config.out)))
    display.announce(job, request.notes)
    job = with_weights(job)
    with interrupts.deferred():
        command = command_line(["serve", *request.arguments] if serve else request.arguments)
        info = run_record(request.config, job, command, varied=[])
        folder = RunFolder.create(request.config.out, ("serve_" if serve else "") + folder_hint(info), info)
        runs = [PendingRun(job, folder)]
        return _dry_run(folder, runs) if job.config.dry_run else run_all(folder, runs, interrupts)


def _multirun(requests: list[ResolvedConfig], command: str, gpus: list[Gpu], interrupts: Interrupts) -> int:
    multirun = Multirun(requests, *_FOR_ALL_RUNS)
    titles, varied = multirun.titles, multirun.varied
    jobs, refusals = check_all({index: request.config for index, request in enumerate(requests)}, gpus)
    if not jobs:
        refuse_if_any(problem for refusal in refusals.values() for problem in refusal.problems)
    for index, refusal in refusals.items():
        display.failure(f"Skipped: {titles[index]}\n{refusal}")

    records = [
        run_record(request.config, refusals.get(i) or jobs[i][1], command_line(request.arguments), varied[i])
        for i, request in enumerate(requests)
    ]
    with interrupts.deferred():
        root = multirun.create("multirun", command, records)
        folders = members(root)
        runs = [PendingRun(job, folders[i], number, titles[i], requests[i].notes) for i, (number, job) in jobs.items()]
        display.overview(runs, len(refusals))
        if requests[0].config.dry_run:
            return max(_dry_run(root, runs), BAD_INPUT if refusals else DONE)
        return run_all(root, runs, interrupts)


def check_all(configs: dict[int, Config], gpus: list[Gpu]) -> tuple[dict[int, tuple[int, Job]], dict[int, BadInput]]:
    """The jobs, each with the number of its deployment, and the refusals. No download begins until all are checked."""
    with step(f"Checking {len(configs)} runs"):
        checked = {index: attempt(preflight, config, gpus, False, []) for index, config in configs.items()}
    checked |= {index: attempt(with_weights, job) for index, job in checked.items() if isinstance(job, Job)}
    jobs = {index: job for index, job in checked.items() if isinstance(job, Job)}
    refusals = {index: refusal for index, refusal in checked.items() if isinstance(refusal, BadInput)}
    shared = share_deployments([configs[index] for index in jobs], list(jobs.values()))
    return dict(zip(jobs, shared, strict=True)), refusals


def _dry_run(root: RunFolder, runs: list[PendingRun]) -> int:
    for run in runs:
        if run.title:
            display.heading(run.title)
            display.announce(run.job, run.notes)
        plan = run.job.plan(folder=run.folder)
        write_json(run.folder.plan_file, plan.to_json({}))
        display.plan(run.job, plan)
    for batch in batches_of(root, runs):
        if script := launcher_for(batch.launcher).script(batch):
            (batch.runs[0].folder.path / "job.sbatch").write_text(script)
            display.script(batch, script)
    display.say(f"Dry run{' of the simulator' if runs[0].job.simulated else ''}: nothing was started.")
    display.say(str(runs[0].folder.plan_file if runs[0].folder == root else root.path))
    return DONE
