"""What the commands that take a config share: reading it from the command line, and making a multirun's folders."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from omegaconf import DictConfig

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator.config.checks import config_problems
from orchestrator.config.compose import Composer
from orchestrator.config.schema import Config
from orchestrator.exit_status import DONE
from orchestrator.facts.gpus import Gpu, detect_gpus
from orchestrator.job.job import Job
from orchestrator.job.provenance import describe_run, now
from orchestrator.preflight.auto import ResolvedConfig, resolve_auto
from orchestrator.preflight.prediction import resolve_for_prediction
from sweeps.store.multirun import create_members, member_name
from sweeps.store.run_folder import RunFolder, out_problems
from sweeps.store.run_info import Status


@dataclass(frozen=True)
class CommandLine:
    composer: Composer
    multirun: bool
    requests: list[ResolvedConfig]
    gpus: list[Gpu]
    """This machine's, or none for a prediction."""


def read_command_line(
    argv: list[str], why_no_multirun: str = "", is_prediction: Callable[[DictConfig], bool] = lambda _: False
) -> CommandLine:
    """As argparse does, it exits once it has answered --help, --cfg or tab completion."""
    composer = Composer(argv)
    if composer.show_hydra_output():
        raise SystemExit(DONE)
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
    if isinstance(checked, Job):
        return describe_run(checked.config, checked, command, varied)
    return describe_run(config, None, command, varied) | {"status": Status.REFUSED, "error": str(checked)}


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
        shared = set.intersection(*(set(request.arguments) for request in requests))
        self.varied = [[word.lstrip("+") for word in request.arguments if word not in shared] for request in requests]
        self.titles = [f"Run {i + 1} of {len(requests)}: {' '.join(words)}" for i, words in enumerate(self.varied)]

    def create(self, hint: str, command: str, records: list[dict[str, Any]]) -> RunFolder:
        """With a folder inside it for each record."""
        dry_run = any(record["status"] == Status.DRY_RUN for record in records)
        planned = {member_name(index, record["varied"]): record for index, record in enumerate(records)}
        info = {"status": Status.DRY_RUN if dry_run else Status.RUNNING, "command": command, "started": now()}
        root = RunFolder.create(self._out, hint, info | {"runs": [], "planned": planned})
        create_members(root)
        return root
