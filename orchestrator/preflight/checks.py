"""From a config to a job, or to every reason why it cannot work. Nothing is started here."""

import contextlib
import os
import resource
import secrets
from collections.abc import Iterator
from dataclasses import replace

from engines.adapter import Engine, Serving, find_adapter
from engines.hardware import Hardware
from engines.model import Model
from engines.problems import BadInput, Problem, refuse_if_any
from engines.process import API_KEY_ENV, LOOPBACK, Device, is_own_program
from orchestrator.config.checks import config_problems, config_warnings
from orchestrator.config.schema import Config
from orchestrator.facts.checkpoint import resolve_model
from orchestrator.facts.endpoint import Endpoint, base_of, describe
from orchestrator.facts.gpus import Gpu, find_gpu, indices_of
from orchestrator.facts.install import find_install
from orchestrator.facts.parser import ParserUnavailable, parser_problems
from orchestrator.job.containers import container_problems, with_absolute_paths
from orchestrator.job.job import Job
from orchestrator.job.placement import lay_out
from orchestrator.job.plan import LOCAL_NODE, Plan
from orchestrator.job.profiling import profile_problems
from orchestrator.node.ports import is_free
from orchestrator.preflight.fit import context_problems, fit_problems
from orchestrator.preflight.local_gpus import as_found, busy_problems, describes, local_pool
from orchestrator.slurm.checks import cluster_problems, path_problems
from orchestrator.slurm.sizing import size_for_client, size_for_slurm
from sweeps.traffic.material import Material, load_material

SPARE_FILES = 64


def preflight(config: Config, gpus: list[Gpu], serve: bool, found: list[Problem]) -> Job:
    """found holds problems that the caller already knows of, to be reported with the rest."""
    problems = list(config_problems(config))
    if any(
        problem.key.startswith(("topology", "model", "hardware", "endpoint", "workload", "launcher."))
        for problem in problems
    ):
        refuse_if_any(found + problems)  # sizes cannot be worked out from these
    problems += found
    if not serve and not config.dry_run and not problems and not config.launcher.on_slurm:
        problems += _file_limit_problems(config)
    if config.launcher.on_slurm:
        problems += path_problems(config.out)
    if config.workload.seed is None:
        seed = secrets.randbelow(2**31) if config.endpoint else 0
        config = replace(config, workload=replace(config.workload, seed=seed))
    job, material = None, None if serve else Material(config.workload)
    with _collecting(problems):
        material = material and load_material(config.workload)
    with _collecting(problems):
        job = (
            _endpoint_job(config, material, problems)
            if config.endpoint
            else _launch_job(config, gpus, material, problems)
        )
    refuse_if_any(problems)
    assert job
    refuse_if_any(_plan_problems(job, gpus))
    return job


@contextlib.contextmanager
def _collecting(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        problems += error.problems


def _endpoint_job(config: Config, material: Material | None, problems: list[Problem]) -> Job:
    url, name = config.endpoint or "", config.model.path
    if material is None:
        cause = "serve launches a server, and an endpoint already is one."
        raise BadInput(Problem("endpoint", cause, "remove one of the two."))
    endpoint = Endpoint(base_of(url), name or "") if config.dry_run else describe(url, name, config.workload)
    if endpoint.max_len:
        problems += context_problems(material, endpoint.max_len, "the endpoint's context")
    job = Job(config, material, endpoint=endpoint, warnings=list(material.warnings))
    return replace(job, allocation=size_for_client(config)) if config.launcher.on_slurm else job


def _launch_job(config: Config, gpus: list[Gpu], material: Material | None, problems: list[Problem]) -> Job | None:
    adapter, launcher = _adapter(config), config.launcher
    needs, local = adapter.needs(config.engine), not launcher.on_slurm
    # A dry run may be for another machine: it then trusts the hardware group, and does not look for the engine.
    here = local and not needs.simulated and (not config.dry_run or describes(config.hardware, gpus))
    pool: tuple[Device, ...] = ()
    hardware, install = config.hardware, None
    with _collecting(problems):
        pool = local_pool(config, gpus if here else [], needs.simulated) if local else ()
    if here:
        used = [gpu for device in pool[: config.topology.gpus] if (gpu := find_gpu(device, gpus))]
        hardware = as_found(hardware, used or gpus)
    elif hardware.memory_gib is None and not hardware.is_cpu:
        problems.append(
            Problem("hardware.memory_gib", f"{hardware.name} has no memory size.", "set it, in GiB per GPU.")
        )
    # An image, or what the job's set-up lines load, cannot be looked into from here.
    if needs.packages and not (config.dry_run or launcher.container or (launcher.setup and not config.engine.python)):
        with _collecting(problems):
            install = find_install(needs, config.engine.python)
    if (port := launcher.port) and local and not config.dry_run and not is_free(LOOPBACK, port):
        problems.append(
            Problem("launcher.port", f"port {port} is taken.", "choose another, or remove it to get a free one.")
        )

    model = _for_hardware(resolve_model(config.model, material.longest_request[0] if material else None), hardware)
    problems += fit_problems(model, hardware, config.topology, material)
    problems += container_problems(launcher, model.path or "", will_run=not config.dry_run)
    config = replace(config, model=model, hardware=hardware, launcher=with_absolute_paths(launcher))
    layout, allocation = None, None
    if not local:
        with _collecting(problems):
            layout, allocation = size_for_slurm(config)
            if layout.nodes > 1:  # the simulator's links, and an engine's rules, go by the size of a node
                config = replace(config, hardware=replace(hardware, gpus_per_node=layout.node_size))
    engine = adapter(Serving(model, config.hardware, config.topology, config.engine, model.path or "", install))
    problems += engine.problems()
    mismatches = list(engine.role_problems()) if config.topology.disaggregated else []
    if not config.engine.ignore_role_rules:
        problems += mismatches
    if problems:
        return None

    warnings = [*config_warnings(config), *engine.warnings(), *(material.warnings if material else ())]
    warnings += [f"A rule between the roles is ignored: {mismatch.cause}" for mismatch in mismatches]
    if layout:
        slots = () if hardware.is_cpu else tuple(range(layout.gpus_per_node))
        devices: dict[str, tuple[Device, ...]] = {f"node{index}": slots for index in range(layout.nodes)}
    else:
        layout, first = lay_out(config.topology, config.topology.gpus), pool[: config.topology.gpus]
        devices = {LOCAL_NODE: tuple(indices_of(first, gpus)) if needs.gpu_indices else first}
    return Job(config, material, engine, None, layout, devices, warnings, pool, allocation)


def _plan_problems(job: Job, gpus: list[Gpu]) -> Iterator[Problem]:
    """Those that show only in a whole job. The slow checks come last, and only if the others pass."""
    config, engine, plan = job.config, job.engine, job.plan()
    if quick := [*profile_problems(config, engine, plan.workers, job.serve), *_key_problems(job, plan)]:
        yield from quick
    elif config.launcher.on_slurm and not config.dry_run and (refusals := list(cluster_problems(job))):
        yield from refusals
    elif engine and not config.dry_run:
        if job.pool and not job.simulated:
            yield from busy_problems(job, gpus)
        if engine.serving.install and engine.parser and config.engine.check_arguments:
            try:
                yield from parser_problems(engine.parser, engine.serving.install, plan.processes)
            except ParserUnavailable as error:
                job.warnings.append(f"The engine's parser does not run here, so the commands are unchecked: {error}")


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
        if job.config.launcher.on_slurm and not os.environ.get(job.engine.api_key_env or ""):
            job.warnings.append(
                f"Anyone on the cluster's network can use this server. To need a key, export {API_KEY_ENV}."
            )
    elif not job.engine.api_key_env and not is_own_program(plan.router.argv):
        cause = f"{job.config.engine.name}'s router cannot be given a key, so the server would be open."
        yield Problem(API_KEY_ENV, cause, "use engine.router=builtin, or unset the variable.")


def _adapter(config: Config) -> type[Engine]:
    if (adapter := find_adapter(config.engine)) is None:
        cause = f"'{config.engine._target_}' is not an engine adapter that can be imported."
        raise BadInput(Problem("engine._target_", cause, "start your engine's file with `defaults: [vllm, _self_]`."))
    return adapter


def _for_hardware(model: Model, hardware: Hardware) -> Model:
    """Most CPUs only emulate 16-bit floats."""
    return replace(model, dtype="float32") if hardware.is_cpu and model.dtype == "auto" else model


def _file_limit_problems(config: Config) -> Iterator[Problem]:
    users = config.load.highest_level.concurrency or 0
    # The router holds the client's connection, and one to each role.
    per_user = 1 if config.endpoint else 1 + len(config.topology.roles)
    hard, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[1], per_user * users + SPARE_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        cause = f"{users} users need {needed} open files, and the hard limit here is {hard}."
        key = "load.search_max" if config.load.search else "load.concurrency"
        yield Problem(key, cause, "raise the limit (ulimit -Hn), or lower the concurrency.")
