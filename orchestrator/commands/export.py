"""`pdrun export`: a run, a dry run or a plan's winner as Kubernetes manifests."""

import contextlib
import shlex
import sys
from dataclasses import fields
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any, suggest
from orchestrator import terminal
from orchestrator.commands.common import read_command_line
from orchestrator.commands.options import Parser, parse_options, split_arguments
from orchestrator.config.checks import config_problems
from orchestrator.config.launcher import LauncherSettings
from orchestrator.config.saved import FROM
from orchestrator.config.schema import Config, saved_config
from orchestrator.exit_status import DONE
from orchestrator.export.handover import Source, hand_over
from orchestrator.export.options import Options
from orchestrator.export.text import as_yaml
from orchestrator.interrupts import Interrupts
from orchestrator.preflight.prediction import predicted_job
from sweeps.planner.verdict import verdict_file
from sweeps.store.multirun import members
from sweeps.store.run_folder import RunFolder, read_json, reading
from sweeps.store.run_info import Kind, Status, kind

USAGE = """pdrun export DIR to=dynamo|llm-d image=IMAGE [key=value ...]

Prints Kubernetes manifests for a run, a dry run, a prediction or a plan's winner. On standard error it says where they
differ from the run, and gives the command that checks the result. It starts nothing, and asks no cluster.

name=NAME               of the resource; default: the model's and the GPU's
topology=NAME           another of a plan's layouts
secret=NAME             the Secret with HF_TOKEN and the run's other secrets; default: hf-token-secret
volume=CLAIM[:/FOLDER]  a claim for the weights, mounted at /models by default
weights=PATH            what the pods load, if not the run's model.path
resources.NAME=AMOUNT   for each worker's pod, such as resources.rdma/ib=1
selector.LABEL=VALUE    the workers' nodes
gpus_per_node=N         default: the run's
shared_memory=SIZE      default: 16Gi
version=X.Y.Z           Dynamo's, if the image's tag does not tell
sidecar=IMAGE           llm-d's routing sidecar
--trust                 needed for another user's plan whose layout was only predicted"""
TRUST = "--trust"
MOST_NAMED = 8
_MAPS = ("resources", "selector")


def export(argv: list[str], interrupts: Interrupts) -> int:
    paths, given = split_arguments([word for word in argv if word != TRUST], USAGE)
    options = _options(given)
    if len(paths) > 1:
        raise BadInput(Problem("export", f"it takes one folder, and was given {len(paths)}.", "export each by itself."))
    with contextlib.redirect_stdout(sys.stderr):  # a slow step says so, and must not land in the manifests
        source = _source(RunFolder(paths[0]), options.topology, [TRUST] if TRUST in argv else [])
    handover = hand_over(source, options)
    heading = f"{source.config.topology.label}, exported by pdrun {source.basis}."
    terminal.verbatim(f"# {heading}\n{as_yaml(handover.manifests)}".rstrip("\n"))
    lines = [heading, *(f"  - {note}" for note in handover.notes)]
    lines += ["To check it from inside the cluster, put the addresses that this lists in place of the capitals:"]
    for line in (*lines, f"  {handover.find_pods}", f"  {handover.check}"):
        printable = "".join(char if char.isprintable() else " " for char in line)
        terminal.console(stderr=True).print(printable, soft_wrap=True)
    return DONE


def _options(given: dict[str, str]) -> Options:
    parsers: dict[str, Parser] = {spec.name: str for spec in fields(Options) if spec.name not in _MAPS}
    entries = [key for key in given if key.startswith(tuple(f"{name}." for name in _MAPS))]
    parsers |= {"gpus_per_node": int} | dict.fromkeys((*entries, "resources.NAME", "selector.LABEL"), str)
    values = parse_options(given, parsers)
    for key in entries:
        name, _, entry = key.partition(".")
        values.setdefault(name, {})[entry] = values.pop(key)
    options = Options(**values)
    refuse_if_any(options.problems())
    return options


def _source(folder: RunFolder, topology: str, trust: list[str]) -> Source:
    info = folder.info()
    if kind(info) == Kind.PLAN:
        return _of_plan(folder, topology, trust)
    if "runs" in info:
        runs = [shlex.quote(str(member.path)) for member in members(folder)]
        named = ", ".join(runs[:MOST_NAMED]) + (", ..." if len(runs) > MOST_NAMED else "")
        raise BadInput(Problem(str(folder.path), "it holds several runs.", f"give the folder of one: {named}."))
    source = _of_run(folder)
    if topology not in ("", label := source.config.topology.label):
        fix = f"remove it, or export what `pdrun rerun {folder.path} topology={topology} dry_run=true` writes."
        raise BadInput(Problem("topology", f"it chooses among a plan's layouts, and this is a run of {label}.", fix))
    return source


def _of_run(folder: RunFolder) -> Source:
    info, key = folder.info(), str(folder.path)
    if "imported_from" in info or (config := saved_config(folder, info)).endpoint is not None:
        cause = "pdrun did not launch the deployment that it measured, so its workers' commands are not known."
        raise BadInput(Problem(key, cause, "give the folder of a launch, a `pdrun serve` or a dry run."))
    if info["status"] == Status.REFUSED:
        raise BadInput(Problem(key, "this run was refused.", f"see why with `pdrun status {key}`."))
    refuse_if_any(each for each in config_problems(config) if each.key.startswith(("topology", "hardware", "model")))
    with reading(folder.info_file):
        versions = {str(name): str(version) for name, version in info["versions"].items()}
    sweep = () if kind(info) == Kind.SERVER else _sweep_of(folder, config)
    return Source(config, _basis(info), versions, sweep)


def _basis(info: dict[str, Any]) -> str:
    if info["status"] == Status.DRY_RUN:
        return "from a dry run: it has not been launched"
    if info.get("source") != "measured":
        how = "predicted" if info.get("source") == "predicted" else "simulated"
        return f"from a {how} run: no real engine has served it"
    if kind(info) == Kind.SERVER:
        return "from a `pdrun serve`"
    return "from a measured run" if info["status"] == Status.DONE else "from a run that has not finished its sweep"


def _of_plan(root: RunFolder, topology: str, trust: list[str]) -> Source:
    """A layout that was only predicted has no folder, so it is resolved as its prediction was."""
    key, file = str(root.path), verdict_file(root)
    if not file.exists():
        raise BadInput(Problem(key, "this plan has no verdict yet.", f"finish it with `pdrun resume {key}`."))
    with reading(file):
        verdict = read_json(file)
        layouts = {each["topology"]: each for each in reversed([*verdict["ranking"], *verdict["unmeasured_ahead"]])}
        best = list(dict.fromkeys(each["topology"] for each in verdict["ranking"]))[:MOST_NAMED]
        if topology and topology not in layouts:
            raise BadInput(Problem("topology", f"the plan has no layout {topology}.", suggest(topology, best)))
        if not (chosen := layouts[topology] if topology else verdict["winner"]):
            fix = f"choose a layout with topology=NAME; the best are {', '.join(best)}." if best else "plan again."
            raise BadInput(Problem(key, "this plan has no winner.", fix))
        run, overrides = chosen["run"], [str(word) for word in chosen["overrides"]]
    if folder := next((member for member in members(root) if member.path.name == run), None):
        return _of_run(folder)
    words = [f"{FROM}{root.path}", *trust, *overrides, "gpus=null"]
    [request] = read_command_line(words, "a layout is one run.", lambda config: True).requests
    config, basis = predicted_job(request.config, []).config, "from a plan's prediction: no real engine has served it"
    return Source(config, basis, sweep=(*_sweep_of(root, config), "load.search=true"))


def _sweep_of(folder: RunFolder, config: Config) -> tuple[str, ...]:
    """Its requests, less the settings that only a launch can honour."""
    resets = {
        "launcher=local": config.launcher != LauncherSettings(),
        "dry_run=false": config.dry_run,
        "profile.workers=[]": config.profile.workers,
        "engine.flush_cache=false": config.engine.flush_cache,
    }
    return (f"{FROM}{folder.path}", *(word for word, is_needed in resets.items() if is_needed))
