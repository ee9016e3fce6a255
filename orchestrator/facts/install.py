"""What is installed in an engine's environment. Asks its interpreter, and imports nothing heavy there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from engines.adapter import Install, Needs
from engines.problems import BadInput, Problem

_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata as metadata, importlib.util, json
def version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown" if importlib.util.find_spec(name) else None
found = {name: known for name in sys.argv[1:] if (known := version(name))}
print(json.dumps({"versions": found, "platform": sys.platform}))
"""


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


def _interpreter(python: str) -> Path:
    path = Path(python).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        fix = "give the engine environment's interpreter, such as /opt/vllm/bin/python."
        raise BadInput(Problem("engine.python", f"{python} is not a program.", fix))
    return Path(found).absolute()  # not resolved: a virtual environment's interpreter is a link


def _probe(needs: Needs, python: Path) -> Install:
    try:
        result = subprocess.run(
            [python, "-c", _PROBE, *needs.packages],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
            check=True,
        )
        found = json.loads(result.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        cause = f"{python} does not run as a Python interpreter."
        raise BadInput(Problem("engine.python", cause, "give the interpreter of the engine's environment.")) from None
    command = python.with_name(needs.command) if needs.command else None
    found["env"] = {name: os.environ[name] for name in needs.watched_env if name in os.environ}
    search = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    found["programs"] = {name: path for name in needs.programs if (path := shutil.which(name, path=search))}
    return Install(str(python), str(command) if command and os.access(command, os.X_OK) else None, **found)
