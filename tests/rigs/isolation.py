"""A network namespace with nothing but loopback, for engines that listen on every address."""

import os
import subprocess

from tests.conftest import require
from tests.rigs.command import Pdrun

ISOLATED = (
    *("unshare", "--net", *(() if os.geteuid() == 0 else ("--map-root-user",))),
    *("sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && HF_HUB_OFFLINE=1 exec "$@"', "sh"),
)


def isolated_pdrun(folder):
    """Each invocation gets a namespace of its own, in which the hub is out of reach."""
    works = subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode == 0
    require(works, "needs network namespaces: Linux, with unshare and ip (apt-get install iproute2)")
    return Pdrun(folder, prefix=ISOLATED)
