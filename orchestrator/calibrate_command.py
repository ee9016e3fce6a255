"""`pdrun calibrate`: from measured runs to a file of the hardware group, which later predictions use."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from rich import box
from rich.table import Table

from engines.adapter import Serving
from engines.hardware import Calibration, Hardware
from engines.problems import BadInput, Problem, refuse_if_any, suggest
from engines.settings import limit_problems
from engines.sim.cost import RATES, cost_engine
from orchestrator import display
from orchestrator.config.compose import OUR_FOLDER, Composer
from orchestrator.config.schema import Config
from orchestrator.exit_status import DONE
from orchestrator.interrupts import Interrupts
from sweeps.calibration.points import MeasuredPoint, calibrated, predict_ms
from sweeps.results import UNREADABLE, Run, load_runs
from sweeps.run_folder import replacing
from sweeps.traffic.material import load_material

USAGE = """pdrun calibrate DIR... [name=...] [hardware=...] [overwrite=true] [dry_run=true]

Fits the cost model to the valid, measured points of these runs, which share one engine and one kind of hardware.
Writes conf/hardware/<name>.yaml; from this folder, `pdrun predict hardware=<name>` then uses it.

name       default: <hardware>-<engine>
hardware   a preset whose rates to start from, in place of the runs' own
overwrite  replace an earlier calibration of that name
dry_run    show the fit, and write nothing"""
FOLDER = Path("conf/hardware")
POOR_FIT = 0.2
_NAME = re.compile(r"(?!(true|false|null|inf|nan|yes|no|on|off)$)[a-z][a-z0-9_-]{0,99}", re.I | re.A)


@dataclass(frozen=True)
class Options:
    name: str | None = None
    hardware: str | None = None
    overwrite: bool = False
    dry_run: bool = False


def calibrate(argv: list[str], interrupts: Interrupts) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE)
        return DONE
    folders, options = _parse(argv)
    runs = {run.folder.path: run for folder in folders for run in load_runs(folder)}
    left_out: list[str] = []
    points = [point for run in runs.values() for point in _points(run, left_out)]
    if not points:
        cause = " ".join(["no valid, measured point was found.", *left_out])
        raise BadInput(Problem("calibrate", cause, "give a run that pdrun launched on a real engine."))
    hardware, engine = _common_hardware(points, options), _common_engine(points)
    name = options.name or "-".join(re.findall(r"[a-z0-9]+", f"{hardware.name.removesuffix(engine)} {engine}".lower()))
    file = FOLDER / f"{name}.yaml"
    refuse_if_any(_name_problems(name, options))

    for reason in left_out:
        display.say(f"Left out: {reason}")
    display.say(f"Fitting {len(points)} measured point{'s' * (len(points) > 1)} of {engine} on {hardware.name}.")
    fitted = calibrated(points, hardware)
    _show(points, hardware, fitted)
    if not options.dry_run:
        _save(file, replace(fitted, name=name), len(points))
        display.say(
            f"From this folder, use it with: pdrun predict hardware={name} engine={points[0].serving.engine.name}"
        )
        display.say(str(file.absolute()))
    return DONE


def _parse(argv: list[str]) -> tuple[list[Path], Options]:
    folders = [Path(word) for word in argv if "=" not in word or Path(word).is_dir()]
    given = dict(word.split("=", 1) for word in argv if "=" in word and not Path(word).is_dir())
    keys = [spec.name for spec in fields(Options)]
    problems = [
        Problem(key, "pdrun calibrate has no such key.", suggest(key, keys)) for key in given if key not in keys
    ]
    switches = {key: given.get(key, "false").lower() for key in ("overwrite", "dry_run")}
    problems += [
        Problem(key, f"'{given[key]}' is not a choice.", "give true or false.")
        for key, word in switches.items()
        if word not in ("true", "false")
    ]
    if not folders:
        problems.append(Problem("calibrate", "no run folder was given.", USAGE.splitlines()[0]))
    refuse_if_any(problems)
    return folders, Options(given.get("name"), given.get("hardware"), *(word == "true" for word in switches.values()))


def _points(run: Run, left_out: list[str]) -> Iterator[MeasuredPoint]:
    name = run.folder.path.name
    if reason := _unusable(run):
        left_out.append(f"{name} {reason}.")
        return
    config = _config(run)
    try:
        material = load_material(config.workload)
    except BadInput as error:
        left_out.append(f"{name} needs its workload's file. {error.problems[0].key}: {error.problems[0].cause}")
        return
    serving = Serving(config.model, config.hardware, config.topology, config.engine, "")
    for figures in (point.figures for point in run.points):
        if figures["valid"] and figures["requests"] and not figures["errors"]:
            yield MeasuredPoint.of(run, figures, serving, material, config.load)
        else:
            why = "had failed requests" if figures["valid"] else f"failed its audit ({figures['flags']})"
            left_out.append(f"point {figures['point']} of {name} {why}.")


def _unusable(run: Run) -> str | None:
    if run.info["status"] == UNREADABLE:
        return "is damaged"
    if not run.points:
        return "has no finished point"
    if run.info["source"] != "measured":
        return f"is {run.info['source']}, not measured"
    if run.info["engine"] == "endpoint":
        return "is of an endpoint, whose workers and hardware pdrun does not know"
    return None


def _config(run: Run) -> Config:
    try:
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), run.info["config"])))
        cause = next((f"{problem.key}: {problem.cause}" for problem in limit_problems(config)), None)
    except OmegaConfBaseException as error:
        cause = f"{str(error).splitlines()[0]}."
    else:
        if cause is None and (config.model.shape.missing or not config.topology.roles):
            cause = "it lacks the model's shape or the workers."
    if cause:
        raise BadInput(Problem(str(run.folder.info_file), f"its config is damaged: {cause}", "restore the file."))
    return config


def _common_engine(points: list[MeasuredPoint]) -> str:
    engines = sorted({cost_engine(point.serving.engine) for point in points})
    if len(engines) > 1:
        cause = f"the runs are of {' and '.join(engines)}, and a calibration holds for one engine."
        raise BadInput(Problem("calibrate", cause, "calibrate each engine's runs apart."))
    return engines[0]


def _common_hardware(points: list[MeasuredPoint], options: Options) -> Hardware:
    found = [point.serving.hardware for point in points]
    hardware = found[-1]
    if options.hardware:
        composer = Composer([f"hardware={options.hardware}"])
        hardware = cast(Hardware, OmegaConf.to_object(composer.jobs()[1][0][1].hardware))
        refuse_if_any(limit_problems(hardware, "hardware."))
        if any(own.kind != hardware.kind for own in found):
            cause = f"{hardware.name} is a {hardware.kind.upper()}, and not all of the runs were on one."
            raise BadInput(Problem("hardware", cause, "remove it, or name the hardware that they ran on."))
    elif len(kinds := {_identity(own): own.name for own in found}) > 1:
        cause = f"the runs are on {' and '.join(kinds.values())}, whose rates differ."
        raise BadInput(
            Problem("calibrate", cause, "calibrate them apart; if it is one machine, name it with hardware=.")
        )
    if not hardware.is_cpu and any(getattr(hardware, rate) is None for rate in RATES):
        fix = "measure them with pdrun doctor and give its profile as hardware=, or give the nearest preset."
        raise BadInput(Problem("hardware", f"the rates of {hardware.name} are not known.", fix))
    return replace(hardware, calibration=Calibration())


def _identity(hardware: Hardware) -> tuple[object, ...]:
    """Runs under an earlier calibration's name are on the same hardware, so the rates decide where there are any."""
    rates = tuple(getattr(hardware, rate) for rate in RATES)
    return (hardware.kind, *rates) if any(rates) or hardware.is_cpu else (hardware.name,)


def _name_problems(name: str, options: Options) -> Iterator[Problem]:
    taken = [path for path in FOLDER.glob("*") if path.name.partition(".")[0] == name]
    if not _NAME.fullmatch(name):
        yield Problem("name", f"'{name}' cannot follow hardware=.", "use a letter, then letters, digits, - or _.")
    elif (ours := OUR_FOLDER / "hardware" / f"{name}.yaml").is_file() and "calibration:" not in ours.read_text():
        yield Problem("name", f"it would hide pdrun's own hardware={name}.", f"use {name}-calibrated.")
    elif taken and not (options.overwrite or options.dry_run):
        yield Problem("name", f"{taken[0]} exists already.", "replace it with overwrite=true, or give another name.")


def _show(points: list[MeasuredPoint], before: Hardware, after: Hardware) -> None:
    table = Table("run", "load", box=box.SIMPLE_HEAD, caption="Means in ms: measured, and predicted before and after.")
    for heading in ("TTFT", "before", "after", "TPOT", "before", "after"):
        table.add_column(heading, justify="right", no_wrap=True)
    for point, old, new in zip(points, predict_ms(points, before), predict_ms(points, after), strict=True):
        times = (point.ttft_ms, old[0], new[0], point.tpot_ms, old[1], new[1])
        table.add_row(point.run, str(point.level), *("" if math.isnan(ms) else f"{ms:,.1f}" for ms in times))
    display.console().print(table)
    errors = {"TTFT": after.calibration.ttft_error, "TPOT": after.calibration.tpot_error}
    known = {metric: error for metric, error in errors.items() if error is not None}
    shares = " and ".join(f"{error:.0%} on {metric}" for metric, error in known.items())
    display.say(f"Four in five of these points are now within {shares}. Other workloads will be further off.")
    if max(known.values()) > POOR_FIT:
        display.say("That is a poor fit: the runs were noisy, or the engine did what the simulator does not.", "yellow")
    if len({(round(point.isl), round(point.osl)) for point in points}) == 1 or len(points) < 3:
        display.say("Add runs with other lengths and loads, so that the fit can tell its terms apart.")


def _save(file: Path, hardware: Hardware, points: int) -> None:
    # hardware=auto must not pick up one engine's calibration, and a CPU's memory is found anew for each run.
    hardware = replace(hardware, matches=None, memory_gib=None if hardware.is_cpu else hardware.memory_gib)
    content = {key: value for key, value in asdict(hardware).items() if value is not None}
    header = f"# Fitted by pdrun calibrate on {time.strftime('%Y-%m-%d')}, to {points} measured points.\n"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as scratch:
            scratch.write_text(header + yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
    except OSError as error:
        fix = "run pdrun calibrate in a folder that you can write to."
        raise BadInput(Problem(str(file), f"cannot be written: {error.strerror}.", fix)) from None
