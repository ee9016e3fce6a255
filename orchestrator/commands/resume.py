"""`pdrun resume`: finishes a run, a multirun or a plan from its folder, and repeats no finished point."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.commands.options import split_arguments
from orchestrator.commands.run import check_all
from orchestrator.commands.status import live_submissions
from orchestrator.config.compose import compose_group
from orchestrator.config.launcher import LauncherSettings
from orchestrator.config.schema import Config, saved_config
from orchestrator.facts.gpus import detect_gpus
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import PendingRun
from orchestrator.job.channel import jobs_folder
from orchestrator.job.provenance import describe_run, now
from orchestrator.launch.follow import conclude, run_all
from orchestrator.node.process_tree import living
from sweeps.store.multirun import close_multirun, create_members, members
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Kind, Status, kind

USAGE = """pdrun resume DIR [launcher.KEY=VALUE ...]

Measures the points that the run, or each run of the multirun, still lacks. Runs that failed or were refused are tried
again, and a plan goes on to its verdict. Only the launcher's settings may change, such as launcher.time_min."""
WINDING_DOWN_S = 60
LauncherChange = Callable[[LauncherSettings], LauncherSettings]


def resume(argv: list[str], interrupts: Interrupts) -> int:
    paths, given = split_arguments(argv, USAGE)
    if len(paths) > 1:
        raise BadInput(Problem("resume", "it takes one run folder.", "resume them one at a time."))
    root, changed = RunFolder(paths[0].resolve()), _launcher_change(given)
    _refuse_other_folders(root)
    _await_end(root)
    create_members(root)
    from sweeps.store.results import load_run

    folders, configs, origin = members(root), {}, "."
    for index, folder in enumerate(folders):
        try:
            if (info := load_run(folder).info)["status"] != Status.DONE:
                configs[index] = _config_in(folder, info, changed)
                origin = info.get("working_directory", ".")
        except BadInput as error:
            if folder == root:
                raise
            display.failure(f"Skipped: {error}")
    plan = root.info().get("plan")
    if not configs and (not plan or (root.path / "verdict.json").exists()):
        display.say("Every run is finished.")
        return _without_launch(root)
    origin = root.info().get("working_directory") or origin
    with contextlib.suppress(OSError):  # its files may be named from there
        os.chdir(origin)
    jobs, refusals = check_all(configs, detect_gpus())
    if not (jobs or plan):
        if all(folders[index].info()["status"] == Status.REFUSED for index in refusals):
            return _without_launch(root)
        refuse_if_any(problem for refusal in refusals.values() for problem in refusal.problems)
    for index, refusal in refusals.items():
        display.failure(f"Skipped: {folders[index].path.name}\n{refusal}")

    def reopened() -> list[PendingRun]:
        for index, (_, job) in jobs.items():
            _reopen(folders[index], describe_run(job.config, job, "", []))
        if folders != [root]:
            root.update(status=Status.RUNNING)
        titles = [f"Resuming {folder.path.name}" for folder in folders]
        return [PendingRun(job, folders[index], deployment, titles[index]) for index, (deployment, job) in jobs.items()]

    if plan:
        from orchestrator.commands.plan import resume_plan

        return resume_plan(root, _config_in(root, plan, changed), reopened, interrupts)
    with interrupts.deferred():
        return run_all(root, reopened(), interrupts)


def _launcher_change(given: dict[str, str]) -> LauncherChange:
    for key in given:
        if not key.startswith("launcher."):
            cause = "with that changed, the new points could not be compared with the finished ones."
            raise BadInput(Problem(key, cause, "start a new run; only launcher.KEY=VALUE may change here."))
    overrides = [f"{key}={value}" for key, value in given.items()]
    typed = compose_group("launcher", overrides) if overrides else LauncherSettings()
    changes: dict[str, Any] = {"detach": False}
    changes |= {name: getattr(typed, name) for name in (key.split(".")[1] for key in given)}

    def changed(saved: LauncherSettings) -> LauncherSettings:
        sbatch = typed.sbatch if "launcher.sbatch" in given else saved.sbatch | typed.sbatch
        return replace(replace(saved, **changes), sbatch=sbatch)

    return changed


def _refuse_other_folders(root: RunFolder) -> None:
    info = root.info()
    if info["status"] == Status.DRY_RUN:
        fix = f"start it with this command, without dry_run=true: {info['command']}"
        raise BadInput(Problem(str(root.path), "it is a dry run, with no sweep to finish.", fix))
    if kind(info) in (Kind.SERVER, Kind.COMPARISON, Kind.PREDICTION):
        cause = f"it is {kind(info).value}, with no sweep to finish."
        raise BadInput(Problem(str(root.path), cause, f"repeat it with {info['command']}"))


def _await_end(root: RunFolder) -> None:
    """A local run whose terminal was killed takes a few seconds to wind down."""
    deadline = time.monotonic() + WINDING_DOWN_S
    while submissions := live_submissions(root):
        orphaned = all(each.handle.terminal and not living(*each.handle.terminal) for each in submissions)
        if not orphaned or time.monotonic() > deadline:
            raise BadInput(Problem(str(root.path), "it is still running.", "wait for it, or end it with `pdrun stop`."))
        time.sleep(0.1)
    shutil.rmtree(jobs_folder(root), ignore_errors=True)


def _config_in(folder: RunFolder, record: dict[str, Any], changed: LauncherChange) -> Config:
    config = saved_config(folder, record)
    return replace(config, out=str(folder.path), launcher=changed(config.launcher))


def _reopen(folder: RunFolder, fresh: dict[str, Any]) -> None:
    info = folder.info()
    changed = [name for name, version in fresh["versions"].items() if info["versions"].get(name, version) != version]
    if folder.points_file.exists() and (changed or fresh["hardware"] != info["hardware"]):
        fresh["warnings"].append(f"Its first points were measured with a different {', '.join(changed) or 'GPU'}.")
    kept = {key: info[key] for key in ("command", "varied", "started") if key in info}
    stale = ("stopped_by", "ended", "deployment_of", "slurm_job")
    info = {key: value for key, value in info.items() if key not in stale}
    folder.replace(info | fresh | kept | {"status": Status.PENDING, "resumed": [*info.get("resumed", []), now()]})


def _without_launch(root: RunFolder) -> int:
    from reports.publish import write_views

    if members(root) != [root]:
        close_multirun(root)
    write_views(root)
    if kind(root.info()) == Kind.PLAN:
        from orchestrator.commands.plan import conclude_plan

        return conclude_plan(root)
    return conclude(root)
