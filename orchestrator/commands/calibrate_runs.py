"""Which points of saved runs can feed a calibration, and the engine and hardware that they share."""

import re
from collections.abc import Iterator
from dataclasses import replace

from engines.adapter import Serving
from engines.hardware import RATES, Calibration, Hardware
from engines.problems import BadInput, Problem, refuse_if_any
from engines.settings import limit_problems
from orchestrator.config.compose import Composer, compose_group
from orchestrator.config.saved import refuse_untrusted
from orchestrator.config.schema import Config, saved_config
from orchestrator.preflight.auto import resolve_auto
from orchestrator.preflight.checks import preflight
from sweeps.calibration.points import MeasuredPoint
from sweeps.store.results import Run
from sweeps.store.run_folder import damaged
from sweeps.store.run_info import Status
from sweeps.traffic.material import load_material

DEPLOYMENT = ("model", "topology", "engine", "hardware")


def points_of(run: Run, overrides: list[str], left_out: list[str], trusted: bool) -> Iterator[MeasuredPoint]:
    """overrides say what was behind an endpoint. left_out gains a sentence for each run or point of no use."""
    name = run.folder.path.name
    if reason := _unusable(run, overrides):
        left_out.append(f"{name} {reason}.")
        return
    config = _config(run)
    if not (config.engine._target_ or "engines.").startswith("engines."):
        refuse_untrusted(run.folder, config, trusted)
    try:
        material = load_material(config.workload)
    except BadInput as error:
        left_out.append(f"{name} needs its workload's file. {error.problems[0].key}: {error.problems[0].cause}")
        return
    served = _described(overrides) if is_undescribed(run) else config
    serving = Serving(served.model, served.hardware, served.topology, served.engine, "")
    for figures in (point.figures for point in run.points):
        if figures["valid"] and figures["requests"] and not figures["errors"]:
            yield MeasuredPoint.of(run, figures, serving, material, config.load)
        else:
            why = "had failed requests" if figures["valid"] else f"failed its audit ({figures['flags']})"
            left_out.append(f"point {figures['point']} of {name} {why}.")


def is_undescribed(run: Run) -> bool:
    """Of an endpoint that is not a `pdrun serve` folder, whose deployment the run would record."""
    config = run.info.get("config") or {}
    return bool(config.get("endpoint")) and not (config.get("telemetry") or {}).get("folder")


def _unusable(run: Run, overrides: list[str]) -> str | None:
    if run.info["status"] == Status.UNREADABLE:
        return "is damaged"
    if not run.points:
        return "has no finished point"
    if run.info["source"] != "measured":
        return f"is {run.info['source']}, not measured"
    given = {re.split("[.=]", override)[0] for override in overrides}
    if is_undescribed(run) and (missing := [f"{group}=" for group in DEPLOYMENT if group not in given]):
        return f"is of an endpoint; say what was behind it with {', '.join(missing)}, as for pdrun serve"
    return None


def _described(overrides: list[str]) -> Config:
    composer = Composer([*overrides, "dry_run=true"])
    _, [(typed, config)] = composer.jobs()
    with composer.explaining():
        resolved = resolve_auto(composer, typed, config, [])
    return preflight(resolved.config, [], serve=True, found=[]).config


def _config(run: Run) -> Config:
    config, file = saved_config(run.folder, run.info), run.folder.info_file
    if problem := next(limit_problems(config), None):
        raise damaged(file, f"its config is damaged: {problem.key}: {problem.cause.rstrip('.')}")
    if not config.endpoint and (config.model.shape.missing or not config.topology.roles):
        raise damaged(file, "its config is damaged: it lacks the model's shape or the workers")
    return config


def common_engine(points: list[MeasuredPoint]) -> str:
    engines = sorted({point.engine for point in points})
    if len(engines) > 1:
        cause = f"the runs are of {' and '.join(engines)}, and a calibration holds for one engine."
        raise BadInput(Problem("calibrate", cause, "calibrate each engine's runs separately."))
    return engines[0]


def common_hardware(points: list[MeasuredPoint], overrides: list[str]) -> Hardware:
    found = [point.serving.hardware for point in points]
    hardware = found[-1]
    if any(override.startswith("hardware=") for override in overrides):
        hardware = compose_group("hardware", [override for override in overrides if override.startswith("hardware")])
        refuse_if_any(limit_problems(hardware, "hardware."))
        if any(own.kind != hardware.kind for own in found):
            cause = f"{hardware.name} is a {hardware.kind.upper()}, and not all of the runs were on one."
            raise BadInput(Problem("hardware", cause, "remove it, or name the hardware that they ran on."))
    elif len(kinds := {_identity(own): own.name for own in found}) > 1:
        cause = f"the runs are on {' and '.join(kinds.values())}, whose rates differ."
        fix = "calibrate them separately; if it is one machine, name it with hardware=."
        raise BadInput(Problem("calibrate", cause, fix))
    if not hardware.is_cpu and any(getattr(hardware, rate) is None for rate in RATES):
        fix = "measure them with pdrun doctor and give its profile as hardware=, or give the nearest preset."
        raise BadInput(Problem("hardware", f"the rates of {hardware.name} are not known.", fix))
    return replace(hardware, calibration=Calibration())


def _identity(hardware: Hardware) -> tuple[object, ...]:
    """Runs under an earlier calibration's name are on the same hardware, so the rates decide where there are any."""
    rates = tuple(getattr(hardware, rate) for rate in RATES)
    return (hardware.kind, *rates) if any(rates) or hardware.is_cpu else (hardware.name,)
