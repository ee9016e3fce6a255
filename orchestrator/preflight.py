"""From a config to a job, or to every reason why it cannot work. Nothing is started here."""

import contextlib
import pkgutil
import resource
import secrets
from collections.abc import Iterator
from dataclasses import replace

from engines.adapter import Engine, Serving
from engines.hardware import GIB, Hardware
from engines.model import Model
from engines.problems import BadInput, Problem, refuse_if_any
from engines.process import LOOPBACK, Device
from orchestrator.config.checks import config_problems, config_warnings
from orchestrator.config.schema import Config
from orchestrator.facts.checkpoint import resolve_model
from orchestrator.facts.endpoint import Endpoint, base_of, describe
from orchestrator.facts.gpus import Gpu, device_pool, find_gpu
from orchestrator.facts.install import find_install
from orchestrator.facts.parser import ParserUnavailable, parser_problems
from orchestrator.fit import context_problems, fit_problems
from orchestrator.job import Job
from orchestrator.launch.ports import is_free
from orchestrator.placement import lay_out
from orchestrator.plan import LOCAL_NODE
from sweeps.traffic.material import Material, load_material

SPARE_FILES = 64


def preflight(config: Config, gpus: list[Gpu], serve: bool, found: list[Problem]) -> Job:
    """found holds problems that the caller already knows of, to be reported with the rest."""
    problems = list(config_problems(config))
    if any(problem.key.startswith(("topology", "model", "hardware", "endpoint", "workload")) for problem in problems):
        refuse_if_any(found + problems)  # sizes cannot be worked out from these
    problems += found
    if not serve and not config.dry_run and not problems:
        problems += _file_limit_problems(config)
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
    return Job(config, material, endpoint=endpoint, warnings=list(material.warnings))


def _launch_job(config: Config, gpus: list[Gpu], material: Material | None, problems: list[Problem]) -> Job | None:
    adapter = _adapter(config)
    needs = adapter.needs(config.engine)
    # A dry run may be for another machine: it then trusts the hardware group, and does not look for the engine.
    real = not needs.simulated and not config.dry_run
    here = real or (not needs.simulated and _describes(config.hardware, gpus))
    devices: list[Device] = []
    hardware, install = config.hardware, None
    with _collecting(problems):
        devices = _devices(config, gpus if here else [], needs.simulated, problems)
    if here:
        used = [gpu for device in devices if (gpu := find_gpu(device, gpus))]
        hardware = _as_found(hardware, used or gpus)
    elif hardware.memory_gib is None and not hardware.is_cpu:
        problems.append(
            Problem("hardware.memory_gib", f"{hardware.name} has no memory size.", "set it, in GiB per GPU.")
        )
    if needs.packages and not config.dry_run:
        with _collecting(problems):
            install = find_install(needs, config.engine.python)
    if (port := config.launcher.port) and not config.dry_run and not is_free(LOOPBACK, port):
        problems.append(
            Problem("launcher.port", f"port {port} is taken.", "choose another, or remove it to get a free one.")
        )

    model = _for_hardware(resolve_model(config.model, material.longest_request[0] if material else None), hardware)
    engine = adapter(Serving(model, hardware, config.topology, config.engine, model.path or "", install))
    problems += fit_problems(model, hardware, config.topology, material)
    problems += engine.problems()
    mismatches = list(engine.role_problems()) if config.topology.disaggregated else []
    if not config.engine.ignore_role_rules:
        problems += mismatches
    if problems:
        return None
    config = replace(config, model=model, hardware=hardware)
    warnings = [*config_warnings(config), *engine.warnings(), *(material.warnings if material else ())]
    warnings += [f"A rule between the roles is ignored: {mismatch.cause}" for mismatch in mismatches]
    layout = lay_out(config.topology, config.topology.gpus)
    job = Job(config, material, engine, None, layout, {LOCAL_NODE: tuple(devices)}, warnings)
    if real:
        problems += _busy_problems(job, gpus)
    if install and engine.parser and config.engine.check_arguments and not problems:
        try:
            problems += parser_problems(engine.parser, install, job.plan().processes)
        except ParserUnavailable as error:
            warnings.append(f"The engine's parser does not run here, so the commands are unchecked: {error}")
    return job


def _adapter(config: Config) -> type[Engine]:
    try:
        adapter = pkgutil.resolve_name(config.engine._target_ or "")
    except (ImportError, AttributeError, ValueError):
        adapter = None
    if not (isinstance(adapter, type) and issubclass(adapter, Engine)):
        cause = f"'{config.engine._target_}' is not an engine adapter that can be imported."
        raise BadInput(Problem("engine._target_", cause, "start your engine's file with `defaults: [vllm, _self_]`."))
    return adapter


def _describes(hardware: Hardware, gpus: list[Gpu]) -> bool:
    return bool(gpus) and (hardware.matches or hardware.name) in gpus[0].name


def _devices(config: Config, gpus: list[Gpu], simulated: bool, problems: list[Problem]) -> list[Device]:
    hardware, topology = config.hardware, config.topology
    if hardware.is_cpu:
        return []
    imaginary = simulated or config.dry_run
    if not gpus and not imaginary:
        fix = "use engine=sim to simulate, hardware=cpu model=tiny to run on the CPU, or dry_run=true to see the plan."
        raise BadInput(Problem("hardware", f"{config.engine.name} needs GPUs, and none is visible here.", fix))
    count = hardware.gpus_per_node if simulated or gpus else hardware.node_size
    pool = device_pool(config.launcher.visible_devices, gpus, count, imaginary)
    if pool is None:
        return list(range(min(topology.gpus, 2**20)))
    if topology.gpus > len(pool.devices):
        shares = " + ".join(f"{role.workers} {name} x {role.gpus_per_worker}" for name, role in topology.roles.items())
        cause = f"{topology.label} needs {topology.gpus} GPUs ({shares}), but {pool.origin}."
        problems.append(
            Problem("topology", cause, "use fewer workers or less parallelism, or make more GPUs available.")
        )
    return list(pool.devices[: topology.gpus])


def _as_found(hardware: Hardware, gpus: list[Gpu]) -> Hardware:
    if hardware.is_cpu:
        import psutil

        return replace(hardware, memory_gib=hardware.memory_gib or psutil.virtual_memory().total / GIB)
    if not gpus:
        return hardware
    if not _describes(hardware, gpus):  # a measurement is never labelled with a GPU that it did not run on
        hardware = Hardware(name=gpus[0].name, gpus_per_node=hardware.gpus_per_node)
    return replace(
        hardware, memory_gib=min(filter(None, (gpu.memory_gib for gpu in gpus)), default=hardware.memory_gib)
    )


def _for_hardware(model: Model, hardware: Hardware) -> Model:
    """Most CPUs only emulate 16-bit floats."""
    return replace(model, dtype="float32") if hardware.is_cpu and model.dtype == "auto" else model


def _busy_problems(job: Job, gpus: list[Gpu]) -> Iterator[Problem]:
    for worker in job.workers:
        for gpu in filter(None, (find_gpu(device, gpus) for device in worker.shares[0].gpus)):
            wanted = worker.settings.gpu_memory_utilization * (gpu.memory_gib or 0)
            if gpu.free_gib is not None and gpu.free_gib < wanted:
                cause = (
                    f"GPU {gpu.index} has {gpu.free_gib:.1f} GiB free, and {worker.name} would claim {wanted:.1f} GiB."
                )
                fix = "end what holds it (see nvidia-smi), choose other GPUs, or lower gpu_memory_utilization."
                yield Problem("launcher.visible_devices", cause, fix)


def _file_limit_problems(config: Config) -> Iterator[Problem]:
    users = max(level.concurrency or 0 for level in config.load.levels)
    # The router holds the client's connection, and one to each role.
    per_user = 1 if config.endpoint else 1 + len(config.topology.roles)
    hard, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[1], per_user * users + SPARE_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        cause = f"{users} users need {needed} open files, and the hard limit here is {hard}."
        yield Problem("load.concurrency", cause, "raise the limit (ulimit -Hn), or lower the concurrency.")
