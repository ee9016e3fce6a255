"""Has an engine's own argument parser read our command lines, in the engine's environment."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from engines.adapter import Install
from engines.problems import Problem
from engines.process import Process
from orchestrator.facts.install import Unanswered, evaluate

ParserUnavailable = Unanswered
_HARNESS = """
import contextlib, io, logging
scope, answer, said = {}, [], io.StringIO()
exec(question["parser"], scope)
logging.getLogger().addHandler(logging.StreamHandler(said))  # some parsers log their complaint
for role, argv in question["commands"]:
    said.truncate(said.seek(0))
    try:
        with contextlib.redirect_stderr(said):
            scope["parse"](role, argv)
        answer.append(None)
    except ImportError:
        raise
    except SystemExit as error:
        answer.append((said.getvalue().strip() or str(error)).splitlines()[-1])
    except Exception as error:
        answer.append(" ".join(str(error).split()) or type(error).__name__)
"""


def complaints(
    parser: str, python: str | Path | Sequence[str], commands: Sequence[tuple[str, Sequence[str]]]
) -> list[str | None]:
    """For each role and command line, None if the parser accepts it."""
    command = [str(python)] if isinstance(python, str | Path) else python
    return list(evaluate(command, _HARNESS, {"parser": parser, "commands": commands}))


def parser_problems(
    parser: str, install: Install, processes: Sequence[Process], python: Sequence[str] = (), weights: Sequence[str] = ()
) -> Iterator[Problem]:
    """One process of each kind is enough. Importing an engine takes long, so what it has accepted is remembered.

    python starts the install's interpreter, if that is in a container.
    """
    kinds = {(p.role, min(p.node_rank, 1)): p for p in processes if not p.on_host and p.role != "service"}
    commands = [(process.role, process.argv) for process in kinds.values()]
    # A hub id becomes a folder once it is downloaded, which is no reason to ask again.
    words = [word for _, argv in commands for word in argv if word not in weights]
    digest = hashlib.sha256(json.dumps([parser, install.python, install.versions, words]).encode()).hexdigest()
    accepted = cache_folder() / "accepted" / digest
    if not commands or os.path.exists(accepted):  # noqa: PTH110  (Path.exists raises where it may not look)
        return
    found = complaints(parser, python or install.python, commands)
    for process, complaint in zip(kinds.values(), found, strict=True):
        if complaint:
            key = "engine.router_args" if process.role == "router" else f"topology.{process.role}.args"
            cause = f"the engine's parser refuses the {process.role} command: {complaint[:400]}"
            yield Problem(
                key, cause, "correct that flag (dry_run=true shows the commands), or install a version that has it."
            )
    if not any(found):
        with contextlib.suppress(OSError):
            accepted.parent.mkdir(parents=True, exist_ok=True)
            accepted.touch()


def cache_folder() -> Path:
    chosen = os.environ.get("PDRUN_CACHE")
    return Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pdrun")
