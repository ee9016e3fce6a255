"""From a config to a planner: the loads that it tries, and the layouts that preflight would take."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from engines.adapter import EngineSettings
from engines.model import Speculative
from engines.problems import BadInput, Problem, refuse_if_any
from engines.topology import PARALLELISMS, ROLES, Role
from orchestrator.commands.common import attempt
from orchestrator.config.overrides import typed_keys
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import detect_gpus
from orchestrator.job.job import Job
from orchestrator.preflight.checks import preflight
from orchestrator.preflight.doubts import Doubt
from orchestrator.preflight.fit import fit_problems
from orchestrator.preflight.prediction import predicted_job
from orchestrator.preflight.resolve import adapter_of
from orchestrator.terminal import step
from sweeps.planner.budget import planner_for_rate
from sweeps.planner.layouts import Candidate, WorkerType
from sweeps.planner.planner import Planner
from sweeps.planner.question import PlannerInput
from sweeps.prediction.limits import prediction_warnings
from sweeps.settings import Load

CHOSEN_LOADS = ("load.concurrency", "load.rate", "load.speed", "load.search")
LIFETIMES_PER_POINT = 4
SLOWEST_TPOT_MS = 200
"""A looser limit says that TPOT does not matter, and not that outputs are that slow."""
REPLAY_S = 300
WORTH_ROUTING = 0.03
"""The share of prompt tokens that must be at stake in the choice of a worker."""


class SetUp(NamedTuple):
    config: Config
    arguments: list[str]
    """Both with what the plan added for all its runs."""
    planner: Planner
    notes: list[str]


def with_layout(config: Config, layout: Candidate) -> Config:
    return replace(config, gpus=None, topology=layout.topology(config.topology), engine=layout.engine(config.engine))


def set_up(config: Config, arguments: list[str], found: list[Problem]) -> SetUp:
    """found holds problems that the caller already knows of."""
    typed, notes = typed_keys(arguments), []
    if shared := _speculation_in_args(config):
        words = [f"model.speculative.{key}={value}" for key, value in asdict(shared).items() if value]
        config, arguments = replace(config, model=replace(config.model, speculative=shared)), [*arguments, *words]
        notes.append(f"A role's args turn speculation on. To be fair, every layout gets it: {' '.join(words)}.")
    replay = bool(config.load.speed) and not typed & {"load.arrival", "load.burstiness"}
    config = replace(config, load=replace(config.load, rate=[1.0], speed=[]))  # each run is given a load of its own
    job = _any_job(config, found)
    assert job.engine
    assert job.material
    refuse_if_any(config.sizing.problems(has_trace=bool(job.material.trace_rate)))
    serving = replace(job.engine.serving, topology=config.topology)
    if serving.model.shape.draft_layers and not serving.model.speculative.method:
        notes.append(f"{serving.model.name} can speculate. To give that to every layout: model.speculative.method=mtp.")
    sized = frozenset(role for role in ROLES if f"topology.{role}.tp" in typed)
    question = PlannerInput(serving, job.material, config.load, config.slo, sized)
    question = replace(question, load=_load(question, replay, "load.seconds_per_rate" in typed))
    config = replace(config, load=question.load, model=replace(config.model, name=serving.model.name))
    chosen = "engine.routing" in typed or config.engine.routing != EngineSettings().routing
    chosen |= "engine.router" in typed and config.engine.router == "builtin"
    if not chosen and question.mix.lost_among(2) > WORTH_ROUTING:
        obstacle = _routing_obstacle(config, job)
        notes += [f"KV-aware routing is not tried: {obstacle}"] * bool(obstacle)
        question = replace(question, vary_routing=not obstacle)
    planner = _planner(config, question, job)
    return SetUp(config, arguments, planner, notes)


def _planner(config: Config, question: PlannerInput, job: Job) -> Planner:
    accepts = partial(_accepts, job, question)
    with step("Listing the layouts"):
        if config.gpus:
            planner = Planner(question, config.gpus, accepts)
        else:
            planner = planner_for_rate(question, config.sizing.target(question.material.trace_rate) or 0, accepts)
    if not planner.layouts:
        least = f"{job.config.topology.label} takes {job.gpus}"
        cause = f"no layout of {config.model.name} fits on gpus={planner.gpus}; {least}."
        raise BadInput(Problem("gpus", cause, "give more GPUs, or use a smaller or quantised model."))
    if not planner.least_split_gpus:
        _check_split(config, job.config.topology.agg, question.sized_roles)
    return planner


def warnings_of(config: Config, planner: Planner, layout: Candidate | None) -> list[str]:
    """Preflight's and the predictor's, for that layout or else for any."""
    job = predicted_job(with_layout(config, layout), []) if layout else _any_job(config, [])
    assert job.engine
    return [*job.warnings, *prediction_warnings(job.engine.serving, planner.question.material), *_stretched(config)]


def _stretched(config: Config) -> Iterator[str]:
    if "context" in config.model.typed_shape:
        yield (
            f"model.shape.context={config.model.shape.context} is taken on trust. If the checkpoint's context is "
            "shorter, the engine needs rope scaling in each role's args, as docs/models.md shows."
        )


def _speculation_in_args(config: Config) -> Speculative | None:
    if config.model.speculative.method:
        return None
    dialect = adapter_of(config).dialect(config.engine)
    try:
        found = [dialect.speculation_of(config.model, getattr(config.topology, role)) for role in reversed(ROLES)]
    except ValueError:  # preflight says what is wrong with the flag
        return None
    return next((each for each in found if each.method), None)


def _load(question: PlannerInput, replay: bool, length_given: bool) -> Load:
    """A point that is not several sessions long ends before its load has built up, so it may be lengthened."""
    load, mix = question.load, question.mix
    if not length_given:
        life_s = mix.life_s(min(question.slo.tpot_ms, SLOWEST_TPOT_MS) / 1000)
        load = replace(load, seconds_per_rate=max(load.seconds_per_rate, round(LIFETIMES_PER_POINT * life_s)))
    if replay and question.material.trace_rate:
        length_s = load.seconds_per_rate if length_given else max(load.seconds_per_rate, REPLAY_S)
        load = replace(load, rate=[], speed=[1.0], duration_s=None if load.requests else load.duration_s or length_s)
    return load


def _routing_obstacle(config: Config, job: Job) -> str:
    """A plan that launches asks this machine too, where the engine's router may not be installed."""
    sizes = job.config.topology.agg
    routed = with_layout(
        config, Candidate(((WorkerType("agg", sizes.tp, sizes.pp, sizes.dp, sizes.ep), 1),)).routed_by_cache()
    )
    checked = (
        attempt(predicted_job, routed, []) if config.dry_run else attempt(preflight, routed, detect_gpus(), False, [])
    )
    problems = checked.problems if isinstance(checked, BadInput) else ()
    return next((problem.cause for problem in problems if problem.key.startswith("engine.rout")), "")


def _check_split(config: Config, fitting: Role, sized: frozenset[str]) -> None:
    """Where a setting rules disaggregation out, and not the budget, "do not disaggregate" would be a false verdict."""
    teams = []
    for name in ("prefill", "decode"):
        given: Role = getattr(config.topology, name)
        role = given if name in sized or given.gpus_per_worker > 1 else fitting
        teams.append((WorkerType(name, role.tp, role.pp, role.dp, role.ep), 1))
    predicted_job(with_layout(config, Candidate(tuple(teams))), [])


def _any_job(config: Config, found: list[Problem]) -> Job:
    """Of the smallest worker that passes preflight, which works out the model, the hardware and the workload."""
    size, given = config.hardware.node_size, config.topology.agg
    kinds = [WorkerType("agg", given.tp, given.pp, given.dp, given.ep)]
    if given.gpus_per_worker == 1 and not config.hardware.is_cpu:
        kinds += [WorkerType("agg", 2**power) for power in range(1, size.bit_length())]
        kinds += [WorkerType("agg", size, pp) for pp in (2, 4, 8)]
    refusals = []
    for kind in kinds:
        try:
            return predicted_job(with_layout(config, Candidate(((kind, 1),))), found)
        except BadInput as refusal:
            refuse_if_any(problem for problem in refusal.problems if not problem.key.startswith("topology"))
            refusals.append(refusal)
    raise refusals[0]


def _accepts(job: Job, question: PlannerInput, layout: Candidate) -> bool:
    """The part of preflight that depends on the layout. Each run that is launched goes through all of it."""
    assert job.engine
    serving, force = layout.serving(question.serving), job.config.force
    given = {
        kind.role
        for kind, _ in layout.teams
        if kind.role in question.sized_roles or getattr(question.serving.topology, kind.role).gpus_per_worker > 1
    }

    def waived(problem: Problem) -> bool:
        """force=true is for what the user chose and for estimates, and not for a size that the plan made up."""
        group, role, key = [*problem.key.split("."), "", ""][:3]
        if group != "topology" or role in given:
            return isinstance(problem, Doubt) or (force and problem.forceable)
        return force and problem.forceable and key not in PARALLELISMS

    if not all(map(waived, fit_problems(serving.model, serving.hardware, serving.topology, job.material))):
        return False
    engine = type(job.engine)(serving)
    by_rules = layout.disaggregated and not serving.engine.ignore_role_rules and not (force and len(given) == 2)
    return all(map(waived, engine.problems())) and not (by_rules and any(engine.role_problems()))
