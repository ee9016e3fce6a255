"""Preflight: finds out about the machine, resolves the job, and checks that it could start. Nothing is started."""

import math
import os
import resource
import shutil
from collections.abc import Iterator
from dataclasses import replace

from engines.adapter import with_flags_read
from engines.problems import Problem, refuse_if_any
from engines.process import API_KEY_ENV, LOOPBACK, is_own_program
from orchestrator.config.schema import Config
from orchestrator.facts.endpoint import Endpoint, base_of, describe, with_pasted_api
from orchestrator.facts.gpus import Gpu, find_gpu, indices_of
from orchestrator.job.containers import missing_for_container, with_absolute_paths
from orchestrator.job.inspection import command_problems, find_engine
from orchestrator.job.job import Job
from orchestrator.job.plan import Plan
from orchestrator.launchers import launcher_for
from orchestrator.node.ports import is_free
from orchestrator.preflight.accuracy import accuracy_problems
from orchestrator.preflight.attach import attach
from orchestrator.preflight.doubts import judge
from orchestrator.preflight.fit import unknown_memory
from orchestrator.preflight.local_gpus import as_found, busy_problems, describes, local_pool, mixed_warnings
from orchestrator.preflight.resolve import Facts, adapter_of, read_inputs, resolve

SPARE_FILES = 64


def preflight(config: Config, gpus: list[Gpu], serve: bool, found: list[Problem]) -> Job:
    """found holds problems that the caller already knows of, to be reported with the rest."""
    config = with_flags_read(attach(config))
    config = replace(config, workload=with_pasted_api(config.workload, config.endpoint))
    facts = read_inputs(config, serve, found)
    with facts.collecting():
        if not config.endpoint:
            _survey(config, gpus, facts)
        elif config.dry_run or serve:
            facts.endpoint = Endpoint(base_of(config.endpoint), config.model.path or "")
        else:
            facts.endpoint = describe(config.endpoint, config.model.path, config.workload)
    if facts.model or facts.endpoint:
        with facts.collecting():
            sized = replace(config, model=facts.model or config.model)
            facts.placement, facts.allocation = launcher_for(config.launcher).size(sized)
    job = resolve(replace(config, launcher=with_absolute_paths(config.launcher)), facts)
    refusals, warnings = judge(check_machine(job, gpus), config.force)
    refuse_if_any(refusals)
    job.warnings.extend(warnings)
    return job


def _survey(config: Config, gpus: list[Gpu], facts: Facts) -> None:
    """Adds the GPUs and the engine's install."""
    needs, launcher = adapter_of(config).needs(config.engine), config.launcher
    local = not launcher_for(launcher).remote
    # A dry run may be for another machine: it then trusts the hardware group, and does not look for the engine.
    here = local and not needs.simulated and (not config.dry_run or describes(config.hardware, gpus))
    with facts.collecting():
        facts.pool = local_pool(config, gpus if here else [], needs.simulated) if local else ()
    first = facts.pool[: config.topology.gpus]
    facts.devices = tuple(indices_of(first, gpus)) if needs.gpu_indices else first
    if here:
        used = [gpu for device in first if (gpu := find_gpu(device, gpus))]
        facts.hardware = as_found(config.hardware, used or gpus)
        facts.warnings += mixed_warnings(used)
    else:
        facts.problems += unknown_memory(config.hardware)
    facts.install = find_engine(config, needs)


def check_machine(job: Job, gpus: list[Gpu]) -> Iterator[Problem]:
    """The slow checks come last, and only if the others pass."""
    config, engine, plan = job.config, job.engine, job.plan()
    launcher, quick = launcher_for(config.launcher), list(_key_problems(job, plan))
    if not config.dry_run:
        quick += missing_for_container(config.launcher, here=not launcher.remote) if engine else ()
        quick += () if launcher.remote else _local_problems(job)
    if refusals := quick or list(launcher.check(job)) or list(accuracy_problems(job)):
        yield from refusals
    elif engine and not config.dry_run:
        if job.pool and not job.simulated:
            yield from busy_problems(job, gpus)
        yield from command_problems(job)


def _local_problems(job: Job) -> Iterator[Problem]:
    config, port = job.config, job.config.launcher.port
    if job.engine and port and not is_free(LOOPBACK, port):
        yield Problem("launcher.port", f"port {port} is taken.", "choose another, or remove it to get a free one.")
    installed = job.engine and job.engine.serving.install
    if config.profile.tool == "nsys" and config.profile.workers and installed and not shutil.which("nsys"):
        fix = "install Nsight Systems and put its bin folder on PATH, or use profile.tool=torch."
        yield Problem("profile.tool", "nsys is not on PATH.", fix)
    if not job.serve:
        yield from _file_limit_problems(config)


def _key_problems(job: Job, plan: Plan) -> Iterator[Problem]:
    if not job.engine:
        return
    workers_key = type(job.engine).api_key_env
    if workers_key and os.environ.get(workers_key) and not job.engine.api_key_env:
        cause = f"the workers would ask for this key, and {job.config.engine.name}'s router does not pass it on."
        yield Problem(workers_key, cause, "use engine.router=builtin, or unset the variable.")
    if not job.serve:
        return
    if not os.environ.get(API_KEY_ENV):
        if job.allocation and not os.environ.get(job.engine.api_key_env or ""):
            job.warnings.append(
                f"Anyone on the cluster's network can use this server. To need a key, export {API_KEY_ENV}."
            )
    elif not job.engine.api_key_env and not is_own_program(plan.router.argv):
        cause = f"{job.config.engine.name}'s router cannot be given a key, so the server would be open."
        yield Problem(API_KEY_ENV, cause, "use engine.router=builtin, or unset the variable.")


def _file_limit_problems(config: Config) -> Iterator[Problem]:
    users = config.load.highest_level.concurrency or 0
    # The limit is of each process. A router holds the client's connection, and one to each role.
    if config.endpoint:  # unless their number is given, there are as many clients as it takes
        files, more = users / config.load.clients if config.load.clients else 0, "load.clients"
    else:
        files, more = (1 + len(config.topology.roles)) * users / (config.engine.routers or 1), "engine.routers"
    hard, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[1], math.ceil(files) + SPARE_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        cause = f"{users} users need {needed} open files in one process, and the hard limit here is {hard}."
        key = "load.search_max" if config.load.search else "load.concurrency"
        yield Problem(key, cause, f"raise the limit (ulimit -Hn) or {more}, or lower the concurrency.")
