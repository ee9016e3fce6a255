"""The node agent, which submitit runs: it starts the plan, sweeps or serves, and tears everything down."""

import contextlib
import os
import resource
import sys
import tempfile
import traceback

from engines.problems import BadInput
from engines.process import API_KEY_ENV, LOOPBACK, NodeBinding
from orchestrator.facts.endpoint import request_headers
from orchestrator.job import Job
from orchestrator.launch import ports
from orchestrator.launch.channel import SERVING, STOPPING, Channel
from orchestrator.launch.deployment import Deployment
from orchestrator.launch.keeper import Keeper
from orchestrator.launch.watch import Failed, Stopped, Watch
from orchestrator.plan import LOCAL_NODE
from sweeps.client.target import Target
from sweeps.run_folder import RunFolder

MAX_OPEN_FILES = 2**20


def run_agent(job: Job, folder: RunFolder, terminal_pid: int) -> None:
    os.setsid()  # so that a SIGKILL to the terminal's process group leaves someone to finish the run folder
    watch = Watch(Channel(folder), terminal_pid)
    watch.progress.pids.append(os.getpid())
    with folder.log_file("agent").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    _raise_file_limit()

    with contextlib.ExitStack() as teardown:
        try:
            watch.check()
            _work(job, folder, watch, teardown)
            status = "done"
        except Stopped:
            status = "interrupted"
        except Exception as error:
            status, watch.progress.failure = "failed", _explain(error, folder)
        watch.enter(STOPPING)
    print(watch.progress.failure or f"The run is {status}.")
    folder.update(status=status, error=watch.progress.failure)


def _work(job: Job, folder: RunFolder, watch: Watch, teardown: contextlib.ExitStack) -> None:
    deployment, config = None, job.config
    headers, secrets = request_headers(config.workload, job.engine.api_key_env if job.engine else API_KEY_ENV)
    extra_body = config.workload.extra_body
    if job.engine:
        count = job.plan().ports_taken[LOCAL_NODE]
        first_port = teardown.enter_context(
            ports.reserve(LOOPBACK, count, ports.ephemeral_range(), config.launcher.port)
        )
        scratch = teardown.enter_context(tempfile.TemporaryDirectory(prefix="pdrun-", dir="/tmp"))
        plan = job.plan({LOCAL_NODE: NodeBinding(LOOPBACK, first_port, scratch)})
        keeper = teardown.enter_context(Keeper())
        watch.progress.pids.append(keeper.pid)
        watch.publish()
        target = Target(
            plan.router.url, config.model.path or "", config.model.shape.vocab, headers, secrets, extra_body
        )
        deployment = Deployment(plan, job.engine, tuple(job.engine.probe_routes(job.workers)), folder, keeper, watch)
        deployment.bring_up(target, config.launcher.startup_timeout_s)
    else:
        assert job.endpoint
        target = Target(job.endpoint.url, job.endpoint.model, None, headers, secrets, extra_body)

    watch.progress.url = target.url
    folder.update(status="running", url=target.url)
    if job.serve:
        watch.enter(SERVING)
        watch.sleep(float("inf"))
    from orchestrator.launch.measure import measure  # pandas is slow to import, and serve has no use for it

    measure(job, target, folder, watch, deployment)


def _explain(error: Exception, folder: RunFolder) -> str:
    if isinstance(error, Failed | BadInput):
        return str(error)
    traceback.print_exc()
    return f"The node agent failed: {type(error).__name__}: {error}\n  Log: {folder.log_file('agent')}"


def _raise_file_limit() -> None:
    """Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard, 10240):  # macOS refuses more
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return
