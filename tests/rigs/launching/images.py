"""A real Apptainer, and an image for it that needs no registry: an empty root that borrows this machine's programs."""

import json
import os
import shutil
import sys

from tests.conftest import require
from tests.rigs.command import ROOT

MARK = "/inside-the-image"


def path_with_apptainer():
    path = f"{os.environ['PATH']}:{ROOT}/.venv-apptainer/bin"
    require(shutil.which("apptainer", path=path), "needs Apptainer: run tests/rigs/install/apptainer")
    return path


def launcher_with_image(folder, name, mounts=(), args=()):
    """Writes the image and a launcher that uses it, and returns the override that selects that."""
    for own in ("usr", "etc", "tmp", "proc", "sys", "dev", "root", "var/tmp", MARK[1:]):
        (folder / "image" / own).mkdir(parents=True)
    for link in ("bin", "lib", "lib64"):
        (folder / "image" / link).symlink_to(f"usr/{link}")
    borrowed = [f"{path}:ro" for path in ("/usr", "/etc/alternatives", "/etc/ld.so.cache", sys.base_prefix)]
    # As root, Apptainer would ask for every capability, which a CI container does not have.
    settings = {
        "name": name,
        "container": "./image",
        "mounts": [*borrowed, *mounts],
        "container_args": ["--no-privs", *args],
    }
    (folder / "conf/launcher").mkdir(parents=True)
    (folder / "conf/launcher/ours.yaml").write_text(json.dumps(settings))
    return "launcher=ours"
