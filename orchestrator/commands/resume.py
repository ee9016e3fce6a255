"""`pdrun resume`: finishes a run, a multirun or a plan from its folder, and repeats no finished point."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.commands.common import run_record
from orchestrator.commands.options import split_arguments
from orchestrator.commands.run import check_all
from orchestrator.commands.status import live_submissions
from orchestrator.config.compose import compose_group
from orchestrator.config.launcher import LauncherSettings
from orchestrator.config.saved import changes, refuse_untrusted
from orchestrator.config.schema import Config, saved_config
from orchestrator.facts.gpus import detect_gpus
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import PendingRun
from orchestrator.job.channel import jobs_folder
from orchestrator.job.provenance import now
from orchestrator.launch.follow import conclude, run_all
from orchestrator.node.process_tree import living
from sweeps.store.multirun import close_multirun, create_members, info_if_readable, members
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Kind, Status, kind
from sweeps.traffic.material import load_material

USAGE = """pdrun resume DIR [--trust] [launcher.KEY=VALUE ...]

Measures the points that the run, or each run of the multirun, still lacks. Runs that failed or were refused are tried
again, and a plan goes on to its verdict. Only the launcher's settings may change, such as launcher.time_min.
--trust is needed for another user's folder, since its config names programs to run."""
WINDING_DOWN_S = 60
LauncherChange = Callable[[LauncherSettings], LauncherSettings]


def resume(argv: list[str], interrupts: Interrupts) -> int:
    paths, given = split_arguments([word for word in argv if word != "--trust"], USAGE)
    if len(paths) > 1:
        raise BadInput(Problem("resume", "it takes one run folder.", "resume them one at a time."))
    root, changed = RunFolder(paths[0].resolve()), _launcher_change(given)
    _refuse_other_folders(root)
    if not os.access(root.path, os.W_OK):
        raise BadInput(
            Problem(str(root.path), "you may not write to it.", "copy it to a folder of your own, and resume the copy.")
        )
    root.refuse_outside_links()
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
    planned = [(root, _config_in(root, plan, changed))] if plan else []
    for folder, config in (*planned, *((folders[index], config) for index, config in configs.items())):
        refuse_untrusted(folder, config, "--trust" in argv)
    origin = root.info().get("working_directory") or origin
    with contextlib.suppress(OSError):  # its files may be named from there
        os.chdir(origin)
    jobs, refusals = check_all(configs, detect_gpus())
    for folder in folders if plan else [folders[index] for index in jobs]:
        _refuse_changed_inputs(folder)
    if not (jobs or plan):
        if all(folders[index].info()["status"] == Status.REFUSED for index in refusals):
            return _without_launch(root)
        refuse_if_any(problem for refusal in refusals.values() for problem in refusal.problems)
    for index, refusal in refusals.items():
        display.failure(f"Skipped: {folders[index].path.name}\n{refusal}")

    def reopened() -> list[PendingRun]:
        for index, (_, job) in jobs.items():
            _reopen(folders[index], run_record(job.config, job, "", []))
        if folders != [root]:
            root.update(status=Status.RUNNING)
        titles = [f"Resuming {folder.path.name}" for folder in folders]
        return [PendingRun(job, folders[index], deployment, titles[index]) for index, (deployment, job) in jobs.items()]

    if plan:
        from orchestrator.commands.plan import resume_plan

        return resume_plan(root, planned[0][1], reopened, interrupts)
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
        fix = f"start it with this command, without dry_run=true: {info.get('command')}"
        raise BadInput(Problem(str(root.path), "it is a dry run, with no sweep to finish.", fix))
    if kind(info) in (Kind.SERVER, Kind.COMPARISON, Kind.PREDICTION):
        cause = f"it is {kind(info).value}, with no sweep to finish."
        raise BadInput(Problem(str(root.path), cause, f"repeat it with {info.get('command')}"))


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


def _refuse_changed_inputs(folder: RunFolder) -> None:
    info = info_if_readable(folder)
    if info["status"] == Status.UNREADABLE or not folder.points_file.exists():
        return
    workload = saved_config(folder, info).workload
    if not (file := workload.trace or workload.prompts):
        return
    material = load_material(workload)
    # A folder with no hashes still has the count and the mean lengths of its file.
    figures = [set(re.findall(r"\d[\d,]*\d|\d", str(text))) for text in (info.get("workload"), material.description)]
    if info["inputs"] != material.hashes if "inputs" in info else not figures[0] <= figures[1]:
        cause = f"it has changed since the points of {folder.path.name} were measured, so new ones would not compare."
        raise BadInput(
            Problem(file, cause, f"put the earlier file back, or start again with `pdrun rerun {folder.path}`.")
        )


def _reopen(folder: RunFolder, fresh: dict[str, Any]) -> None:
    info = folder.info()
    if folder.points_file.exists() and (changed := list(changes(info, fresh))):
        fresh["warnings"] = [*fresh["warnings"], f"Since its first points were measured, {'; '.join(changed)}."]
    kept = {key: info[key] for key in ("command", "varied", "started", "derived") if key in info}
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
