"""From a config and the facts about it to a job, with no look at the machine. Predictions stop here."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from engines.adapter import Engine, Install, Serving, find_adapter
from engines.hardware import Hardware
from engines.memory import with_engine_kv_dtype
from engines.model import Model
from engines.problems import BadInput, Problem, refuse_if_any
from engines.process import Device
from engines.stack import Stack
from orchestrator.config.checks import config_problems, config_warnings
from orchestrator.config.schema import Config
from orchestrator.facts.checkpoint import STAND_IN, Purpose, is_placeholder, model_warnings, resolve_model
from orchestrator.facts.endpoint import Endpoint
from orchestrator.job.containers import container_problems
from orchestrator.job.job import Allocation, Job
from orchestrator.job.mounts import Mount
from orchestrator.job.placement import Placement, lay_out
from orchestrator.job.plan import LOCAL_NODE
from orchestrator.job.profiling import profile_problems
from orchestrator.preflight.doubts import Doubt, judge
from orchestrator.preflight.fit import context_problems, fit_problems, size_problems, speculative_problems
from orchestrator.preflight.memory import with_room_for_kv
from orchestrator.terminal import step
from sweeps.traffic.material import Material, load_material

_SIZES = ("topology", "model", "hardware", "endpoint", "workload", "launcher.")


@dataclass
class Facts:
    """What a config does not say itself."""

    problems: list[Problem]
    """Those met while finding out, to be reported with the rest."""
    material: Material | None
    hardware: Hardware
    purpose: Purpose
    model: Model | None = None
    endpoint: Endpoint | None = None
    install: Install | None = None
    placement: Placement | None = None
    """None on one machine, whose GPUs are then the pool, and first the devices."""
    pool: tuple[Device, ...] = ()
    devices: tuple[Device, ...] = ()
    allocation: Allocation | None = None
    warnings: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            self.problems += error.problems


def read_inputs(config: Config, serve: bool, found: list[Problem], predicted: bool = False) -> Facts:
    """The workload's files and the model's shape. found holds problems that the caller already knows of."""
    problems = list(config_problems(config))
    if not (config.endpoint or any(problem.key.startswith(_SIZES) for problem in problems)):
        problems += [*size_problems(config.topology), *speculative_problems(config.model.speculative)]
    purpose: Purpose = "prediction" if predicted else "dry run" if config.dry_run else "run"
    if purpose == "run" and not config.endpoint:
        problems += _placeholder_problems(config)
    if any(problem.key.startswith(_SIZES) for problem in problems):
        refuse_if_any(found + problems)  # nothing can be worked out from these
    workload = config.workload
    if workload.seed is None:
        workload = replace(workload, seed=secrets.randbelow(2**31) if config.endpoint else 0)
    facts = Facts(problems + found, None if serve else Material(workload), config.hardware, purpose)
    with facts.collecting(), step("Reading the workload"):
        facts.material = facts.material and load_material(workload)
    if not config.endpoint:
        with facts.collecting():
            longest = max(facts.material.longest_request[0], config.accuracy.context) if facts.material else None
            model = resolve_model(config.model, longest, purpose, mounted_folders(config))
            model = with_engine_kv_dtype(model, config.hardware)
            emulates_half = config.hardware.is_cpu and model.dtype == "auto"  # as most CPUs do
            facts.model = replace(model, dtype="float32") if emulates_half else model
    return facts


def mounted_folders(config: Config) -> dict[str, str]:
    """The host's folder for each that the container is given."""
    mounts = map(Mount.parse, config.launcher.mounts if config.launcher.container else ())
    return {mount.target: mount.source for mount in mounts if mount}


def _placeholder_problems(config: Config) -> Iterator[Problem]:
    if is_placeholder(path := config.model.path):
        yield Problem("model.path", f"{path} stands for a recipe's alias.", "set model.path=HUB_ID_OR_FOLDER.")
    if is_placeholder(image := config.launcher.container):
        fix = "set launcher.container=IMAGE, or launcher.container=null with engine.python."
        yield Problem("launcher.container", f"{image} stands for a recipe's alias.", fix)


def resolve(config: Config, facts: Facts) -> Job:
    """Raises every reason why it cannot work."""
    seed = facts.material.workload.seed if facts.material else config.workload.seed or 0
    config = replace(config, workload=replace(config.workload, seed=seed))
    facts, job = replace(facts, problems=[*facts.problems]), None
    with facts.collecting():
        config = replace(config, load=facts.material.load_for(config.load)) if facts.material else config
        job = _endpoint_job(config, facts) if config.endpoint else _engine_job(config, facts)
    refusals, warnings = judge(facts.problems, config.force)
    refuse_if_any(refusals)
    assert job
    job.warnings[:0] = warnings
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
    if layout and layout.nodes > 1:  # the simulator's links, and an engine's rules, go by the size of a node
        hardware = replace(hardware, gpus_per_node=layout.node_size)
    engine = adapter(Serving(model, hardware, topology, config.engine, model.path or "", facts.install))
    modelled, stand_in = engine.simulated or facts.purpose == "prediction", model.shape.family == STAND_IN.family
    warnings = [*facts.warnings, *model_warnings(model), *config_warnings(config)]
    if not stand_in:
        stack = engine.stack or Stack(cost_family="vllm")
        found = list(fit_problems(model, hardware, topology, material, "vllm" if modelled else stack.cost_family))
        # In the simulator the estimate is the truth.
        facts.problems += [Problem(**vars(each)) for each in found] if modelled and model.known else found
    if modelled and (roomy := with_room_for_kv(model, hardware, topology)) != topology:
        warnings.append("No memory is left for KV, so the simulator is given a small cache all the same.")
        topology, engine = roomy, adapter(replace(engine.serving, topology=roomy))
    if not modelled and (problem := _remote_code_problem(model, facts.purpose)):
        facts.problems.append(problem)
    if facts.purpose == "dry run":
        facts.problems += [Doubt(**vars(each)) for each in _placeholder_problems(config) if each.key != "model.path"]
    facts.problems += container_problems(config.launcher, model.path or "")
    facts.problems += [_in_doubt(problem, model) for problem in engine.problems()]
    mismatches = list(engine.role_problems()) if topology.disaggregated else []
    if config.engine.ignore_role_rules:
        warnings += [f"A rule between the roles is ignored: {mismatch.cause}" for mismatch in mismatches]
    else:
        facts.problems += [replace(mismatch, forceable=True) for mismatch in mismatches]
    if judge(facts.problems, config.force)[0]:
        return None

    config = replace(config, model=model, hardware=hardware, topology=topology)
    warnings += [*engine.warnings(), *(material.warnings if material else ())]
    if layout:
        slots = () if hardware.is_cpu else tuple(range(layout.gpus_per_node))
        devices: dict[str, tuple[Device, ...]] = {f"node{index}": slots for index in range(layout.nodes)}
    else:
        layout, devices = lay_out(topology, topology.gpus), {LOCAL_NODE: facts.devices}
    return Job(config, material, engine, None, layout, devices, warnings, facts.pool, facts.allocation)


def _in_doubt(problem: Problem, model: Model) -> Problem:
    """An engine's rule on formats or parallel sizes is no surer than the shape that it was given."""
    by_shape = problem.key.endswith((".quantization", ".tp", ".pp", ".dp", ".ep")) and not model.known
    guessed = by_shape or model.shape.family == STAND_IN.family
    return Doubt(**vars(problem)) if problem.forceable and guessed else problem


def _remote_code_problem(model: Model, purpose: Purpose) -> Problem | None:
    """Found now, and not after the download and the queue. Whose code to run is the user's choice."""
    if model.trust_remote_code or not model.stored.remote_code:
        return None
    cause = f"{model.path} does not load without running its own Python files."
    fix = "read them on its hub page, then set model.trust_remote_code=true."
    return (Problem if purpose == "run" else Doubt)("model.trust_remote_code", cause, fix, forceable=True)


def adapter_of(config: Config) -> type[Engine]:
    if (adapter := find_adapter(config.engine)) is None:
        cause = f"'{config.engine._target_}' is not an engine adapter that can be imported."
        raise BadInput(Problem("engine._target_", cause, "start your engine's file with `defaults: [vllm, _self_]`."))
    return adapter
