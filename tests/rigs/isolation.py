"""A network namespace with nothing but loopback, for engines that listen on every address."""

import os
import subprocess
import sys
from pathlib import Path

from tests.conftest import require
from tests.rigs.command import Pdrun
from tests.rigs.fake_gpus import script


def isolated_pdrun(folder):
    """Each invocation gets a namespace of its own, in which the hub is out of reach."""
    unshare = "unshare --net" if os.geteuid() == 0 else "unshare --net --map-root-user"
    enter = f"{unshare} sh -c 'PATH=$PATH:/usr/sbin ip link set lo up && HF_HUB_OFFLINE=1 exec \"$@\"' sh"
    works = subprocess.run(f"{enter} true", shell=True, capture_output=True).returncode == 0
    require(works, "needs network namespaces: Linux, with unshare and ip (apt-get install iproute2)")
    pdrun = Path(sys.executable).with_name("pdrun")
    return Pdrun(folder, script(folder / ".isolated-pdrun", f'#!/bin/sh\nexec {enter} "{pdrun}" "$@"\n'))
