"""`pdrun resume`: finishes a run, a multirun or a plan from its folder, and repeats no finished point."""

import contextlib
import os
import shutil
import time
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.commands.run import check_all
from orchestrator.commands.status import live_submissions
from orchestrator.config.compose import Composer
from orchestrator.config.schema import Config
from orchestrator.exit_status import DONE
from orchestrator.facts.gpus import detect_gpus
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import PendingRun
from orchestrator.job.channel import jobs_folder
from orchestrator.job.provenance import describe_run, now
from orchestrator.launch.follow import conclude, run_all
from orchestrator.node.process_tree import living
from sweeps.store.multirun import PENDING, close_multirun, create_members, members
from sweeps.store.run_folder import RunFolder

USAGE = """pdrun resume DIR [launcher.KEY=VALUE ...]

Measures the points that the run, or each run of the multirun, still lacks. Runs that failed or were refused are tried
again, and a plan goes on to its verdict. Only the launcher's settings may change, such as launcher.time_min."""
WINDING_DOWN_S = 60


def resume(argv: list[str], interrupts: Interrupts) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE)
        return DONE
    overrides = [word for word in argv if "=" in word and not Path(word).is_dir()]
    paths = [word for word in argv if word not in overrides]
    if len(paths) != 1:
        raise BadInput(Problem("resume", "it takes one run folder.", USAGE.splitlines()[0]))
    root, changes = RunFolder(Path(paths[0]).expanduser().resolve()), _launcher_changes(overrides)
    _refuse_other_folders(root)
    _await_end(root)
    create_members(root)

    folders, configs, origin = members(root), {}, "."
    for index, folder in enumerate(folders):
        try:
            if config := _unfinished_config(folder):
                configs[index] = replace(config, launcher=replace(config.launcher, **changes))
                origin = folder.info().get("working_directory", ".")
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
    if not (jobs or plan) and all(folders[index].info()["status"] == "refused" for index in refusals):
        return _without_launch(root)
    if not (jobs or plan):
        refuse_if_any(problem for refusal in refusals.values() for problem in refusal.problems)
    for index, refusal in refusals.items():
        display.failure(f"Skipped: {folders[index].path.name}\n{refusal}")

    def reopened() -> list[PendingRun]:
        for index, (_, job) in jobs.items():
            _reopen(folders[index], describe_run(job.config, job, "", []))
        if folders != [root]:
            root.update(status="running")
        titles = [f"Resuming {folder.path.name}" for folder in folders]
        return [PendingRun(job, folders[index], deployment, titles[index]) for index, (deployment, job) in jobs.items()]

    if plan:
        from orchestrator.commands.plan import resume_plan

        config = _config_in(root, plan)
        return resume_plan(root, replace(config, launcher=replace(config.launcher, **changes)), reopened, interrupts)
    with interrupts.deferred():
        return run_all(root, reopened(), interrupts)


def _launcher_changes(overrides: list[str]) -> dict[str, Any]:
    keys = [override.lstrip("+").partition("=")[0] for override in overrides]
    for key in keys:
        if not key.startswith("launcher."):
            cause = "with that changed, the new points would not belong with the old."
            raise BadInput(Problem(key, cause, "start a new run; only launcher.KEY=VALUE may change here."))
    if not overrides:
        return {"detach": False}
    composer = Composer(overrides)
    given = composer.to_object(composer.jobs()[1][0][1].launcher)
    return {"detach": False} | {name: getattr(given, name) for name in (key.split(".")[1] for key in keys)}


def _refuse_other_folders(root: RunFolder) -> None:
    info = root.info()
    kinds = {
        "a dry run": info["status"] == "dry_run",
        "a server's folder": info.get("serve"),
        "a comparison": "runs" in info and "slo" in info,
        "a prediction": info.get("command", "").startswith("pdrun predict"),
    }
    for kind in (kind for kind, is_one in kinds.items() if is_one):
        raise BadInput(Problem(str(root.path), f"it is {kind}, with no sweep to finish.", f"run {info['command']}"))


def _await_end(root: RunFolder) -> None:
    """A local run whose terminal was killed takes a few seconds to wind down."""
    deadline = time.monotonic() + WINDING_DOWN_S
    while submissions := live_submissions(root):
        orphaned = all(each.handle.terminal and not living(*each.handle.terminal) for each in submissions)
        if not orphaned or time.monotonic() > deadline:
            raise BadInput(Problem(str(root.path), "it is still running.", "wait for it, or end it with `pdrun stop`."))
        time.sleep(0.1)
    shutil.rmtree(jobs_folder(root), ignore_errors=True)


def _unfinished_config(folder: RunFolder) -> Config | None:
    from sweeps.store.results import load_run

    info = load_run(folder).info
    return None if info["status"] == "done" else _config_in(folder, info)


def _config_in(folder: RunFolder, record: dict[str, Any]) -> Config:
    try:
        config: Config = _rebuilt(Config, record["config"])
        return replace(config, out=str(folder.path))
    except (TypeError, AttributeError, KeyError):
        raise BadInput(Problem(str(folder.info_file), "its config is not as pdrun wrote it.", "restore it.")) from None


def _rebuilt(kind: Any, values: dict[str, Any]) -> Any:
    """Not through OmegaConf, which would expand a ${...} in the user's text once more."""
    nested = {spec.name: spec.type for spec in fields(kind) if is_dataclass(spec.type)}
    return kind(**{key: _rebuilt(nested[key], value) if key in nested else value for key, value in values.items()})


def _reopen(folder: RunFolder, fresh: dict[str, Any]) -> None:
    info = folder.info()
    changed = [name for name, version in fresh["versions"].items() if info["versions"].get(name, version) != version]
    if folder.points_file.exists() and (changed or fresh["hardware"] != info["hardware"]):
        fresh["warnings"].append(
            f"It was resumed with another {', '.join(changed) or 'GPU'} than its first points had."
        )
    kept = {key: info[key] for key in ("command", "varied", "started") if key in info}
    stale = ("stopped_by", "ended", "deployment_of", "slurm_job")
    info = {key: value for key, value in info.items() if key not in stale}
    folder.replace(info | fresh | kept | {"status": PENDING, "resumed": [*info.get("resumed", []), now()]})


def _without_launch(root: RunFolder) -> int:
    from reports.publish import write_views

    if members(root) != [root]:
        close_multirun(root)
    write_views(root)
    if "plan" in root.info():
        from orchestrator.commands.plan import conclude_plan

        return conclude_plan(root)
    return conclude(root)
