"""What is installed in an engine's environment. Asks its interpreter, and imports nothing heavy there."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from engines.adapter import Install, Needs
from engines.problems import BadInput, Problem

TIMEOUT_S = 300
PULL_TIMEOUT_S = 1800  # an image's first use may download it
_PROBE = """
import importlib.metadata as metadata, importlib.util, os, shutil
def version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown" if importlib.util.find_spec(name) else None
python = question["python"] if os.sep in question["python"] else sys.executable
beside = os.path.dirname(python)
search = os.pathsep.join([beside, os.environ.get("PATH", os.defpath)])
command = question["command"]
answer = {
    "python": python,
    "command": command and shutil.which(command, path=search if question["in_image"] else beside),
    "versions": {name: known for name in question["packages"] if (known := version(name))},
    "platform": sys.platform,
    "env": {name: os.environ[name] for name in question["watched_env"] if name in os.environ},
    "programs": {name: path for name in question["programs"] if (path := shutil.which(name, path=search))},
}
"""
_MARK = "pdrun-answer "  # an engine may log before it, and on its way out
_AROUND = f"""import sys; sys.path[:] = filter(None, sys.path)
import json; code, question = json.load(sys.stdin); exec(code); print("\\n{_MARK}" + json.dumps(answer))"""


class Unanswered(Exception):
    """The code did not run to its end, as when an engine cannot be imported on a login node with no GPU driver."""


def evaluate(python: Sequence[str], code: str, question: Any, timeout_s: float = TIMEOUT_S) -> Any:
    """Runs code that reads `question` and sets `answer`."""
    env, order = os.environ | {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}, json.dumps([code, question])
    try:
        said = subprocess.run(
            [*python, "-c", _AROUND],
            input=order,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unanswered(type(error).__name__) from None
    if answer := re.search(f"^{_MARK}(.*)", said.stdout, re.M):
        return json.loads(answer[1])
    raise Unanswered((said.stderr.strip() or "it said nothing").splitlines()[-1])


def find_install(needs: Needs, python: str | None) -> Install:
    """In engine.python; else beside pdrun; else beside the engine's command on PATH."""
    if python:
        return _probe(needs, _interpreter(python))
    own = _probe(needs, Path(sys.executable))
    command = shutil.which(needs.command) if needs.command else None
    if needs.packages[0] in own.versions or command is None:
        return own
    neighbour = shutil.which("python3", path=Path(command).resolve().parent) or shutil.which("python3")
    return _probe(needs, Path(neighbour)) if neighbour else own


def find_in_image(command: Sequence[str], python: str, needs: Needs) -> Install:
    """command starts that Python in the image. Programs that the image lacks are taken from the host."""
    install = Install(**evaluate(command, _PROBE, _question(needs, python, True), PULL_TIMEOUT_S))
    on_host = {name: path for name in needs.programs if name not in install.programs and (path := shutil.which(name))}
    return replace(install, programs=install.programs | on_host, host_programs=tuple(on_host.values()))


def _question(needs: Needs, python: str, in_image: bool = False) -> dict[str, Any]:
    return asdict(needs) | {"python": python, "in_image": in_image, "programs": [*needs.programs, "mpirun"]}


def _interpreter(python: str) -> Path:
    path = Path(python).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        fix = "give the engine environment's interpreter, such as /opt/vllm/bin/python."
        raise BadInput(Problem("engine.python", f"{python} is not a program.", fix))
    return Path(found).absolute()  # not resolved: a virtual environment's interpreter is a link


def _probe(needs: Needs, python: Path) -> Install:
    try:
        return Install(**evaluate([str(python)], _PROBE, _question(needs, str(python))))
    except Unanswered:
        cause = f"{python} does not run as a Python interpreter."
        raise BadInput(Problem("engine.python", cause, "give the interpreter of the engine's environment.")) from None
