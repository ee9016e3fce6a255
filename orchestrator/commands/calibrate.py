"""`pdrun calibrate`: from measured runs to a file of the hardware group, which later predictions use."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml
from rich import box
from rich.table import Table

from engines.hardware import Hardware
from engines.problems import BadInput, Problem, refuse_if_any, suggest
from orchestrator import display
from orchestrator.commands.calibrate_runs import DEPLOYMENT, common_engine, common_hardware, points_of
from orchestrator.config.compose import OUR_FOLDER
from orchestrator.exit_status import DONE
from orchestrator.interrupts import Interrupts
from sweeps.calibration.points import MeasuredPoint, calibrated, predict_ms
from sweeps.store.results import load_runs
from sweeps.store.run_folder import replacing

USAGE = """pdrun calibrate DIR... [name=...] [hardware=...] [overwrite=true] [dry_run=true]

Fits the cost model to the valid, measured points of these runs, which share one engine and one kind of hardware.
Writes conf/hardware/<name>.yaml; from this folder, `pdrun predict hardware=<name>` then uses it.

name       default: <hardware>-<engine>
hardware   a preset whose rates to start from, in place of the runs' own
overwrite  replace an earlier calibration of that name
dry_run    show the fit, and write nothing

For runs against an endpoint, say what was behind it as for pdrun serve: model=, topology=, engine= and hardware=."""
KEYS = ("name", "overwrite", "dry_run", *DEPLOYMENT)
FOLDER = Path("conf/hardware")
POOR_FIT = 0.2
_NAME = re.compile(r"(?!(true|false|null|inf|nan|yes|no|on|off)$)[a-z][a-z0-9_-]{0,99}", re.I | re.A)


@dataclass(frozen=True)
class Options:
    name: str | None
    overrides: list[str]
    overwrite: bool
    dry_run: bool


def calibrate(argv: list[str], interrupts: Interrupts) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE)
        return DONE
    folders, options = _parse(argv)
    runs = {run.folder.path: run for folder in folders for run in load_runs(folder)}
    if not any(run.info["engine"] == "endpoint" for run in runs.values()):
        refuse_if_any(_unused(options.overrides))
    left_out: list[str] = []
    points = [point for run in runs.values() for point in points_of(run, options.overrides, left_out)]
    if not points:
        cause = " ".join(["no valid, measured point was found.", *left_out])
        raise BadInput(Problem("calibrate", cause, "give a run that pdrun launched on a real engine."))
    hardware, engine = common_hardware(points, options.overrides), common_engine(points)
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
    overrides = [f"{key}={value}" for key, value in given.items() if key.partition(".")[0] in DEPLOYMENT]
    unknown = [key for key in given if key not in KEYS and key.partition(".")[0] not in DEPLOYMENT]
    problems = [Problem(key, "pdrun calibrate has no such key.", suggest(key, KEYS)) for key in unknown]
    switches = {key: given.get(key, "false").lower() for key in ("overwrite", "dry_run")}
    problems += [
        Problem(key, f"'{given[key]}' is not a choice.", "give true or false.")
        for key, word in switches.items()
        if word not in ("true", "false")
    ]
    if not folders:
        problems.append(Problem("calibrate", "no run folder was given.", USAGE.splitlines()[0]))
    refuse_if_any(problems)
    return folders, Options(given.get("name"), overrides, *(word == "true" for word in switches.values()))


def _unused(overrides: list[str]) -> Iterator[Problem]:
    has_preset = any(override.startswith("hardware=") for override in overrides)
    for key in (override.partition("=")[0] for override in overrides):
        if not key.startswith("hardware"):
            yield Problem(key, "it describes an endpoint, and these runs record their own deployments.", "remove it.")
        elif not has_preset:
            yield Problem(key, "it changes a preset, and none is named.", "add one, such as hardware=h100.")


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
