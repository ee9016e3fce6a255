"""From a config and the facts about it to a job, with no look at the machine. Predictions stop here."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from engines.adapter import Engine, Install, Serving, find_adapter
from engines.hardware import Hardware
from engines.model import Model
from engines.problems import BadInput, Problem, refuse_if_any
from engines.process import Device
from orchestrator.config.checks import config_problems, config_warnings
from orchestrator.config.schema import Config
from orchestrator.facts.checkpoint import resolve_model
from orchestrator.facts.endpoint import Endpoint
from orchestrator.job.containers import container_problems
from orchestrator.job.job import Allocation, Job
from orchestrator.job.placement import Placement, lay_out
from orchestrator.job.plan import LOCAL_NODE
from orchestrator.job.profiling import profile_problems
from orchestrator.preflight.fit import context_problems, fit_problems
from sweeps.traffic.material import Material, load_material

_SIZES = ("topology", "model", "hardware", "endpoint", "workload", "launcher.")


@dataclass
class Facts:
    """What a config does not say itself."""

    problems: list[Problem]
    """Those met while finding out, to be reported with the rest."""
    material: Material | None
    hardware: Hardware
    model: Model | None = None
    endpoint: Endpoint | None = None
    install: Install | None = None
    placement: Placement | None = None
    """None on one machine, whose GPUs are then the pool, and first the devices."""
    pool: tuple[Device, ...] = ()
    devices: tuple[Device, ...] = ()
    allocation: Allocation | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            self.problems += error.problems


def read_inputs(config: Config, serve: bool, found: list[Problem]) -> Facts:
    """The workload's files and the model's shape. found holds problems that the caller already knows of."""
    problems = list(config_problems(config))
    if any(problem.key.startswith(_SIZES) for problem in problems):
        refuse_if_any(found + problems)  # nothing can be worked out from these
    workload = config.workload
    if workload.seed is None:
        workload = replace(workload, seed=secrets.randbelow(2**31) if config.endpoint else 0)
    facts = Facts(problems + found, None if serve else Material(workload), config.hardware)
    with facts.collecting():
        facts.material = facts.material and load_material(workload)
    if not config.endpoint:
        with facts.collecting():
            model = resolve_model(config.model, facts.material.longest_request[0] if facts.material else None)
            emulates_half = config.hardware.is_cpu and model.dtype == "auto"  # as most CPUs do
            facts.model = replace(model, dtype="float32") if emulates_half else model
    return facts


def resolve(config: Config, facts: Facts) -> Job:
    """Raises every reason why it cannot work."""
    seed = facts.material.workload.seed if facts.material else config.workload.seed or 0
    config = replace(config, workload=replace(config.workload, seed=seed))
    facts, job = replace(facts, problems=[*facts.problems]), None
    with facts.collecting():
        job = _endpoint_job(config, facts) if config.endpoint else _engine_job(config, facts)
    refuse_if_any(facts.problems)
    assert job
    refuse_if_any(profile_problems(job.config, job.engine, job.plan().workers, job.serve))
    return job


def _endpoint_job(config: Config, facts: Facts) -> Job:
    material, endpoint = facts.material, facts.endpoint
    if material is None:
        cause = "serve launches a server, and an endpoint already is one."
        raise BadInput(Problem("endpoint", cause, "remove endpoint to launch one, or serve to measure that one."))
    if endpoint and endpoint.max_len:
        facts.problems += context_problems(material, endpoint.max_len, "the endpoint's context")
    return Job(config, material, endpoint=endpoint, warnings=list(material.warnings), allocation=facts.allocation)


def _engine_job(config: Config, facts: Facts) -> Job | None:
    adapter, topology = adapter_of(config), config.topology
    model, hardware, material, layout = facts.model, facts.hardware, facts.material, facts.placement
    if model is None:
        return None
    facts.problems += fit_problems(model, hardware, topology, material)
    facts.problems += container_problems(config.launcher, model.path or "")
    if layout and layout.nodes > 1:  # the simulator's links, and an engine's rules, go by the size of a node
        hardware = replace(hardware, gpus_per_node=layout.node_size)
    config = replace(config, model=model, hardware=hardware)
    engine = adapter(Serving(model, hardware, topology, config.engine, model.path or "", facts.install))
    facts.problems += engine.problems()
    mismatches = list(engine.role_problems()) if topology.disaggregated else []
    if not config.engine.ignore_role_rules:
        facts.problems += mismatches
    if facts.problems:
        return None

    warnings = [*config_warnings(config), *engine.warnings(), *(material.warnings if material else ())]
    warnings += [f"A rule between the roles is ignored: {mismatch.cause}" for mismatch in mismatches]
    if layout:
        slots = () if hardware.is_cpu else tuple(range(layout.gpus_per_node))
        devices: dict[str, tuple[Device, ...]] = {f"node{index}": slots for index in range(layout.nodes)}
    else:
        layout, devices = lay_out(topology, topology.gpus), {LOCAL_NODE: facts.devices}
    return Job(config, material, engine, None, layout, devices, warnings, facts.pool, facts.allocation)


def adapter_of(config: Config) -> type[Engine]:
    if (adapter := find_adapter(config.engine)) is None:
        cause = f"'{config.engine._target_}' is not an engine adapter that can be imported."
        raise BadInput(Problem("engine._target_", cause, "start your engine's file with `defaults: [vllm, _self_]`."))
    return adapter
