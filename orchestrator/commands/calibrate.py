"""`pdrun calibrate`: from measured runs to a file of the hardware group, which later predictions use."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import yaml
from rich import box
from rich.table import Table

from engines.hardware import Hardware
from engines.plurals import counted
from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display, terminal
from orchestrator.commands.calibrate_runs import DEPLOYMENT, common_engine, common_hardware, is_undescribed, points_of
from orchestrator.commands.options import Parser, parse_options, split_arguments, switch
from orchestrator.config.hardware_file import existing_file, name_from, name_problems, write_hardware
from orchestrator.exit_status import DONE
from orchestrator.interrupts import Interrupts
from sweeps.calibration.points import MeasuredPoint, acceptances, calibrated, predict_ms
from sweeps.store.results import load_runs

USAGE = """pdrun calibrate DIR... [name=...] [hardware=...] [overwrite=true] [dry_run=true] [--trust]

Fits the cost model to the valid, measured points of these runs, which share one engine and one kind of hardware.
Writes conf/hardware/<name>.yaml; from this folder, `pdrun predict hardware=<name>` then uses it.

name       default: <hardware>-<engine>
hardware   a preset whose rates to start from, in place of the runs' own
overwrite  replace an earlier calibration of that name
dry_run    show the fit, and write nothing
--trust    load the adapter that another user's run names, if it is not one of pdrun's

For runs against an endpoint, say what was behind it as for pdrun serve: model=, topology=, engine= and hardware=."""
OPTIONS: dict[str, Parser] = {"name": str, "overwrite": switch, "dry_run": switch, **dict.fromkeys(DEPLOYMENT, str)}
POOR_FIT = 0.2


def calibrate(argv: list[str], interrupts: Interrupts) -> int:
    folders, given = split_arguments([word for word in argv if word != "--trust"], USAGE)
    overrides = [f"{key}={given.pop(key)}" for key in list(given) if key.partition(".")[0] in DEPLOYMENT]
    options = parse_options(given, OPTIONS)
    runs = {run.folder.path: run for folder in folders for run in load_runs(folder)}
    if not any(map(is_undescribed, runs.values())):
        refuse_if_any(_unused(overrides))
    left_out: list[str] = []
    points = [point for run in runs.values() for point in points_of(run, overrides, left_out, "--trust" in argv)]
    if not points:
        cause = " ".join(["no valid, measured point was found.", *left_out])
        raise BadInput(Problem("calibrate", cause, "give a run that pdrun launched on a real engine."))
    hardware, engine = common_hardware(points, overrides), common_engine(points)
    name = options.get("name") or name_from(f"{hardware.name.removesuffix(engine)} {engine}")
    refuse_if_any(name_problems("name", name, "calibrated"))
    if (taken := existing_file(name)) and not (options.get("overwrite") or options.get("dry_run")):
        fix = "replace it with overwrite=true, or give another name."
        raise BadInput(Problem("name", f"{taken} exists already.", fix))

    for reason in left_out:
        display.say(f"Left out: {reason}")
    display.say(f"Fitting {counted(len(points), 'measured point')} of {engine} on {hardware.name}.")
    with terminal.step("Predicting them again under other constants"):
        fitted = calibrated(points, hardware)
    _show(points, hardware, fitted)
    for constant, chance in acceptances(points).items():
        display.say(f"{chance:.0%} of the drafted tokens were accepted in turn, which the profile has as {constant}.")
    if not options.get("dry_run"):
        file, served_by = _save(fitted, name, len(points)), points[0].serving.engine.name
        display.say(f"From this folder, use it with: pdrun predict hardware={name} engine={served_by}")
        display.say(str(file.absolute()))
    return DONE


def _unused(overrides: list[str]) -> Iterator[Problem]:
    has_preset = any(override.startswith("hardware=") for override in overrides)
    for key in (override.partition("=")[0] for override in overrides):
        if not key.startswith("hardware"):
            yield Problem(key, "it describes an endpoint, and these runs record their own deployments.", "remove it.")
        elif not has_preset:
            yield Problem(key, "it changes a preset, and none is named.", "add one, such as hardware=h100.")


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
    display.say(f"80% of these points are now within {shares}. Other workloads will be further off.")
    if max(known.values()) > POOR_FIT:
        display.say("That is a poor fit: the runs were noisy, or the engine did what the simulator does not.", "yellow")
    if len({(round(point.isl), round(point.osl)) for point in points}) == 1 or len(points) < 3:
        display.say("Add runs with other lengths and loads, so that the fit can separate compute, memory and overhead.")


def _save(hardware: Hardware, name: str, points: int) -> Path:
    if hardware.is_cpu:  # its memory is found anew for each run
        hardware = replace(hardware, name=name, memory_gib=None)
    else:  # a run keeps these rates only on a GPU that they match
        hardware = replace(hardware, name=name, matches=hardware.matches or hardware.name)
    content = {key: value for key, value in asdict(hardware).items() if value is not None}
    header = f"# Fitted by pdrun calibrate on {time.strftime('%Y-%m-%d')}, to {points} measured points.\n"
    return write_hardware(name, header + yaml.safe_dump(content, sort_keys=False))
