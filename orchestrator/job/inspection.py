"""Looks into the engine's own environment, which may be an image, before any weights load.

It is done before launch where this machine can run that environment, and otherwise on the job's first node.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from engines.adapter import Install, Needs
from engines.problems import Problem
from engines.process import Process
from orchestrator.config.schema import Config
from orchestrator.facts.install import Unanswered, find_in_image, find_install
from orchestrator.facts.parser import parser_problems
from orchestrator.job.containers import Container, runtime_of, with_absolute_paths
from orchestrator.job.job import Job
from orchestrator.terminal import step


def find_engine(config: Config, needs: Needs) -> Install | None:
    """None where it cannot be seen from here."""
    launcher = config.launcher
    if config.dry_run or not needs.packages or not _runs_here(config):
        return None
    if not launcher.container:
        with step("Looking at the engine's environment"):
            return find_install(needs, config.engine.python)
    found = _in_image(config, needs)
    return found if isinstance(found, Install) else None  # command_problems says why, or the job's node tries again


def command_problems(job: Job) -> Iterator[Problem]:
    """What the engine's parser refuses. What could not be checked joins the job's warnings."""
    assert job.engine
    launcher, install = job.config.launcher, job.engine.serving.install
    if launcher.on_slurm and not install:
        return
    if launcher.container and job.needs.packages and not install:
        job.warnings.append(_unseen(job, _in_image(job.config, job.needs)))
    ranked = install and any(process.mpi for process in job.plan().processes)
    if install and ranked and not launcher.on_slurm and "mpirun" not in install.programs:
        cause = "its workers are MPI tasks, and there is no mpirun beside its Python or on PATH."
        yield Problem("engine", cause, "install Open MPI there, or run in the engine's image: launcher.container.")
    try:
        yield from _parser_problems(job, "")
    except Unanswered as error:
        if not launcher.on_slurm:  # a login node often has no GPU driver, and the job's first node asks again
            job.warnings.append(_unparsed(error))


def inspected_on_node(job: Job, node: str) -> tuple[Job, list[Problem]]:
    """Does on this node of a job what the login node could not. Raises BadInput if engine.python does not run."""
    assert job.engine
    config, warnings, refusals = job.config, [*job.warnings], list[Problem]()
    if job.needs.packages and not job.engine.serving.install:
        if config.launcher.container:
            install = _in_image(config, job.needs, job.container, node)
        else:
            install = find_install(job.needs, config.engine.python)
        if isinstance(install, Unanswered):
            return replace(job, warnings=[*warnings, _unseen(job, install)]), []
        engine = type(job.engine)(replace(job.engine.serving, install=install))
        job = replace(job, engine=engine)
        mismatches = list(engine.role_problems()) if config.topology.disaggregated else []
        for problem in [*engine.problems(), *mismatches]:
            is_rule = problem in mismatches
            if (config.force and (problem.forceable or is_rule)) or (is_rule and config.engine.ignore_role_rules):
                warnings.append(f"A refusal was overridden. {problem.key}: {problem.cause}")
            else:
                refusals.append(problem)
        if refusals:
            return job, refusals
        warnings += engine.warnings()
    try:
        return replace(job, warnings=warnings), list(_parser_problems(job, node))
    except Unanswered as error:
        return replace(job, warnings=[*warnings, _unparsed(error)]), []


def _in_image(config: Config, needs: Needs, container: Container | None = None, node: str = "") -> Install | Unanswered:
    with step(f"Looking into {config.launcher.container}"):
        container = container or Container(with_absolute_paths(config.launcher))
        return _look(_python(config, container, node), config.engine.python or "", needs)


@cache  # a multirun's runs share their image
def _look(command: tuple[str, ...], python: str, needs: Needs) -> Install | Unanswered:
    try:
        return find_in_image(command, python, needs)
    except Unanswered as error:
        return error


def _runs_here(config: Config) -> bool:
    launcher = config.launcher
    if launcher.python:  # the nodes may have another kind of processor
        return False
    if launcher.container:
        return runtime_of(launcher) != "pyxis" and bool(shutil.which(runtime_of(launcher)))
    return bool(config.engine.python or not launcher.setup)  # what the set-up lines load is not loaded here


def _python(config: Config, container: Container, node: str = "", python: str | None = None) -> tuple[str, ...]:
    """The command that starts the engine's interpreter."""
    argv, gpus = (python or config.engine.python or "python3",), () if config.hardware.is_cpu else (0,)
    return container.around(
        Process("inspection", "service", node, argv, "", (), gpus), label=f"pdrun-{os.getpid()}", reads_input=True
    ).argv


def _parser_problems(job: Job, node: str) -> Sequence[Problem]:
    assert job.engine
    engine, config, install = job.engine, job.config, job.engine.serving.install
    if not (install and engine.parser and config.engine.check_arguments):
        return []
    python = _python(config, job.container, node, install.python)
    with step("Having the engine's own parser read the commands"):
        weights = (engine.serving.weights, config.model.path or "")
        return list(parser_problems(engine.parser, install, job.plan().processes, python, weights))


def _unseen(job: Job, why: object) -> str:
    version = job.config.engine.version
    basis = f"The plan is for engine.version={version}" if version else "Set engine.version if it is not the newest"
    return f"The engine in {job.config.launcher.container} could not be checked: {why}. {basis}."


def _unparsed(error: Unanswered) -> str:
    return f"The engine's parser does not run here, so the commands are unchecked: {error}"
