"""What the commands that take a config share: reading it from the command line, and making a multirun's folders."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.config.checks import config_problems
from orchestrator.config.compose import Composer
from orchestrator.config.saved import FROM, derived, since_origin, user_name
from orchestrator.config.schema import Config
from orchestrator.exit_status import DONE
from orchestrator.facts.gpus import Gpu, detect_gpus
from orchestrator.job.job import Job
from orchestrator.job.provenance import describe_run, now
from orchestrator.preflight.auto import ResolvedConfig, resolve_auto
from orchestrator.preflight.prediction import resolve_for_prediction
from sweeps.store.multirun import create_members, member_name
from sweeps.store.run_folder import RunFolder, out_problems
from sweeps.store.run_info import Status, swept_values


@dataclass(frozen=True)
class CommandLine:
    composer: Composer
    multirun: bool
    requests: list[ResolvedConfig]
    gpus: list[Gpu]
    """This machine's, or none for a prediction."""


def read_command_line(
    argv: list[str],
    why_no_multirun: str = "",
    is_prediction: Callable[[DictConfig], bool] = lambda _: False,
) -> CommandLine:
    """As argparse does, it exits once it has answered --help, --cfg or tab completion."""
    composer = Composer(argv)
    if composer.show_hydra_output():
        raise SystemExit(DONE)
    # Reading any key may resolve a ${...} of the user's.
    with display.step("Reading the config", in_pipes=False), composer.explaining():
        multirun, composed = composer.jobs()
        if multirun and why_no_multirun:
            raise BadInput(Problem("--multirun", why_no_multirun, "remove -m, and give one value per key."))
        first = composed[0][1]
        if is_prediction(first):
            gpus, requests = [], [resolve_for_prediction(composer, *run) for run in composed]
        else:
            gpus = detect_gpus()
            requests = [resolve_auto(composer, *run, gpus) for run in composed]
    if composer.args.cfg:
        composer.print_config(first)
        raise SystemExit(DONE)
    return CommandLine(composer, multirun, requests, gpus)


def run_record(config: Config, checked: Job | BadInput, command: str, varied: list[str]) -> dict[str, Any]:
    """The first run.json of a run that preflight passed or refused."""
    if not isinstance(checked, Job):
        return describe_run(config, None, command, varied) | {
            "status": Status.REFUSED,
            "error": str(checked),
            "user": user_name(),
        }
    info = describe_run(checked.config, checked, command, varied)
    info |= {"user": user_name(), "derived": derived(config, checked.config)}
    info["inputs"] = checked.material.hashes if checked.material else {}
    if origin := _origin(shlex.split(command)):
        info["rerun_of"] = str(origin.path)
        info["warnings"] = [*info["warnings"], *(changed := since_origin(info))]
        display.notes(changed)
    return info


def folder_hint(*records: dict[str, Any], swept: Iterable[str] = ()) -> str:
    """What the runs have in common, and the keys in which they differ."""
    values = ({str(record.get(key) or "") for record in records} for key in ("name", "topology", "model", "engine"))
    shared = [value.rpartition("/")[2] for each in values if len(each) == 1 for value in each if value]
    keys = "-".join(dict.fromkeys(key.rpartition(".")[2] for key in swept))
    return "_".join(dict.fromkeys([*shared, f"by-{keys}"] if keys else shared))


def _origin(words: list[str]) -> RunFolder | None:
    return next((RunFolder(Path(word.removeprefix(FROM))) for word in words if word.startswith(FROM)), None)


def attempt(check: Callable[..., Job], *arguments: Any) -> Job | BadInput:
    """A run that is refused does not stop the others, and appears in the report with its cause."""
    try:
        return check(*arguments)
    except BadInput as refusal:
        return refusal


class Multirun:
    def __init__(self, requests: list[ResolvedConfig], *keys_for_all: str) -> None:
        """A malformed config refuses every run, since it may hold a secret and so must not reach a run folder."""
        configs, self._out = [request.config for request in requests], requests[0].config.out
        for key in ("out", *keys_for_all):
            if len(set(map(attrgetter(key), configs))) > 1:
                raise BadInput(Problem("--multirun", f"{key} applies to the whole multirun.", f"give {key} one value."))
        refuse_if_any([*out_problems(self._out), *(p for config in configs for p in config_problems(config))])
        arguments = [_with_saved_overrides(request.arguments) for request in requests]
        shared = set.intersection(*map(set, arguments))
        self.varied = [[word.lstrip("+") for word in words if word not in shared] for words in arguments]
        self.titles = [f"Run {i + 1} of {len(requests)}: {' '.join(words)}" for i, words in enumerate(self.varied)]

    def create(self, hint: str, command: str, records: list[dict[str, Any]]) -> RunFolder:
        """With a folder inside it for each record."""
        dry_run = any(record["status"] == Status.DRY_RUN for record in records)
        planned = {member_name(index, record["varied"]): record for index, record in enumerate(records)}
        info = {"status": Status.DRY_RUN if dry_run else Status.RUNNING, "command": command, "started": now()}
        info |= {key: records[0][key] for key in ("name", "note") if len({record[key] for record in records}) == 1}
        hint = f"{hint}_{folder_hint(*records, swept=swept_values(records[0]))}"
        root = RunFolder.create(self._out, hint, info | {"user": user_name()} | {"runs": [], "planned": planned})
        create_members(root)
        return root


def _with_saved_overrides(words: list[str]) -> list[str]:
    """A multirun's members differ again as they did when they were saved."""
    origin = _origin(words)
    saved = origin.info().get("varied", []) if origin else []
    return list(
        {word.lstrip("+").partition("=")[0]: word for word in [*saved, *words] if not word.startswith(FROM)}.values()
    )
