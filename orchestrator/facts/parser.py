"""Has an engine's own argument parser read our command lines, in the engine's environment."""

import contextlib
import hashlib
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from engines.adapter import Install
from engines.problems import Problem
from engines.process import Process

TIMEOUT_S = 300
# Its last line of output lists, for each command, the parser's complaint or null.
_HARNESS = """
import sys
sys.path[:] = filter(None, sys.path)
import contextlib, io, json
order, scope, complaints = json.load(sys.stdin), {}, []
exec(order["parser"], scope)
for role, argv in order["commands"]:
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            scope["parse"](role, argv)
        complaints.append(None)
    except ImportError:
        raise
    except SystemExit as error:
        complaints.append((said.getvalue().strip() or str(error)).splitlines()[-1])
    except Exception as error:
        complaints.append(" ".join(str(error).split()) or type(error).__name__)
print("\\n" + json.dumps(complaints))
"""


class ParserUnavailable(Exception):
    """It could not be imported here, as on a login node with no GPU driver."""


def complaints(parser: str, python: str, commands: Sequence[tuple[str, Sequence[str]]]) -> list[str | None]:
    """For each role and command line, None if the parser accepts it."""
    order = json.dumps({"parser": parser, "commands": commands})
    env = os.environ | {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    try:
        result = subprocess.run(
            [python, "-c", _HARNESS], input=order, env=env, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ParserUnavailable(type(error).__name__) from None
    for line in reversed(result.stdout.splitlines() if result.returncode == 0 else []):
        with contextlib.suppress(ValueError):  # an engine may log on its way out
            if isinstance(found := json.loads(line), list):
                return found
    raise ParserUnavailable((result.stderr.strip() or "it said nothing").splitlines()[-1])


def parser_problems(parser: str, install: Install, processes: Sequence[Process]) -> Iterator[Problem]:
    """One process of each kind is enough. Importing an engine takes long, so what it has accepted is remembered."""
    kinds = {(p.role, min(p.node_rank, 1)): p for p in processes if not p.on_host and p.role != "service"}
    commands = [(process.role, process.argv) for process in kinds.values()]
    digest = hashlib.sha256(json.dumps([parser, install.python, install.versions, commands]).encode()).hexdigest()
    accepted = cache_folder() / "accepted" / digest
    if not commands or os.path.exists(accepted):  # noqa: PTH110  (Path.exists raises where it may not look)
        return
    found = complaints(parser, install.python, commands)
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
