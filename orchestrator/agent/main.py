"""The node agent, which submitit runs on every node. The first leads, and the others follow it."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from orchestrator.agent.cluster import follower_log, join
from orchestrator.agent.remote import follow
from orchestrator.agent.watch import Signals, Watch
from orchestrator.job.batch import UNFINISHED, Batch
from orchestrator.job.launcher import KEY_ENV
from orchestrator.launchers import launcher_for
from orchestrator.node.environment import raise_limits
from orchestrator.node.errors import Failed, Stopped

TROUBLE_LINGER_S = 3


def run_agent(batch: Batch) -> NoReturn:
    signals, key = Signals(), os.environ.pop(KEY_ENV, "").encode()
    raise_limits()
    launcher = launcher_for(batch.launcher)
    if not launcher.remote:
        os.setsid()  # so that a SIGKILL to the terminal's process group leaves someone to finish the run folder
    if launcher.rank():
        _log_to(follower_log(batch, launcher.node_name()))
        status = _follow(batch, key, signals)
    else:
        from orchestrator.agent.lead import Lead

        _log_to(batch.agent_log)
        status = 0 if Lead(batch, Watch(batch.channel, signals)).run_all(key) else UNFINISHED
    os._exit(status)  # without waiting for abandoned threads; the run folder is the result, not submitit's pickle


def _follow(batch: Batch, key: bytes, signals: Signals) -> int:
    try:
        return 0 if follow(*join(batch, key, signals), signals) else 1
    except Stopped:
        return 0
    except Failed as error:
        print(error)
        with contextlib.suppress(OSError):
            batch.channel.write("trouble", str(error))
        time.sleep(TROUBLE_LINGER_S)  # Slurm ends the other agents when this one fails
        return 1


def _log_to(log: Path) -> None:
    with contextlib.suppress(OSError):
        log.parent.mkdir(exist_ok=True)
        with log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
