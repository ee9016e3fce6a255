"""The lead agent's work: each run of its batch in turn, and a true status for each, however it ends."""

import contextlib
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from engines.problems import BadInput
from engines.process import API_KEY_ENV
from orchestrator.agent.accuracy import score
from orchestrator.agent.cluster import Cluster
from orchestrator.agent.deployment import LOG_GRACE_S, Deployment, deploy
from orchestrator.agent.disk import Reserve, full_disk_message
from orchestrator.agent.limits import TimeLimit, check_terminal
from orchestrator.agent.relay import relaying
from orchestrator.agent.remote import NodeLost
from orchestrator.agent.served import Served
from orchestrator.agent.view import launched_view, view_by_urls
from orchestrator.agent.watch import Watch
from orchestrator.facts.endpoint import request_headers
from orchestrator.facts.gpus import INHERITED
from orchestrator.job.batch import Batch, PendingRun, RunSource, file_sizes, refresh_report
from orchestrator.job.channel import NO_ROOM, SERVING, STARTING, STOPPING, Progress
from orchestrator.job.job import Job
from orchestrator.job.provenance import now
from orchestrator.launchers import launcher_for
from orchestrator.masking import masked
from orchestrator.node.errors import Failed, Stopped
from orchestrator.node.process_tree import identity
from sweeps.client.target import Target
from sweeps.store.multirun import ON_REQUEST, close_multirun
from sweeps.store.run_folder import write_json
from sweeps.store.run_info import Status


class Lead:
    def __init__(self, batch: Batch, watch: Watch) -> None:
        self._batch, self._watch, self._cluster = batch, watch, Cluster(batch, watch)
        self._launcher, self._reserve = launcher_for(batch.launcher), Reserve(batch.channel.path)
        self._deployment: Deployment | None = None
        self._sweeps = 0
        self._failed_deployments: dict[int, str] = {}
        self._may_go_on = True
        watch.progress.processes = [identity(os.getpid())]
        watch.progress.step = self._launcher.step()
        watch.checks.append(TimeLimit(batch, watch.signals))
        if batch.terminal:
            watch.checks.append(partial(check_terminal, batch.terminal))

    def run_all(self, key: bytes) -> bool:
        """Whether every run was done."""
        batch, statuses = self._batch, []
        try:
            for index, run in enumerate(batch.runs):
                statuses.append(self._attempt(index, run, key))
                if batch.source and self._may_go_on and run is batch.runs[-1]:
                    self._close_deployment()
                    self._extend(batch.source)
                last = not self._may_go_on or run is batch.runs[-1]
                keep = not last and statuses[-1] == Status.DONE and batch.runs[index + 1].deployment == run.deployment
                if not keep:  # the report is written while the engines stop: Slurm may soon kill the job
                    self._cluster.begin_close()
                if last and batch.root != run.folder:
                    self._saving(partial(close_multirun, batch.root))
                    self._saving(partial(refresh_report, batch.root))
                self._saving(partial(refresh_report, run.folder))
                if not keep:
                    self._close_deployment()
                if last:
                    break
            self._reserve.release()
            self._saving(lambda: batch.channel.write("ended", file_sizes(batch)))
        finally:
            self._close_deployment()
            self._cluster.dismiss()
        return statuses == [Status.DONE] * len(batch.runs)

    def _extend(self, source: RunSource) -> None:
        batch, first = self._batch, self._batch.runs[0].job
        try:
            with _gpus_as_in_the_terminal(batch):
                run = source()
        except Exception as error:
            self._saving(partial(print, masked("".join(traceback.format_exception(error)))))
            self._saving(partial(batch.root.update, error=masked(f"The next run could not be chosen: {error}")))
            return
        if run and first.engine:
            batch.runs.append(replace(run, job=run.job.loading_from(first.engine.serving.weights)))
            self._watch.progress.added.append((os.path.relpath(run.folder.path, batch.root.path), run.title))

    def _attempt(self, index: int, run: PendingRun, key: bytes) -> str:
        watch, before = self._watch, self._watch.progress
        watch.progress = Progress(STARTING, index, before.added, before.states, before.processes, before.step)
        try:
            watch.publish()
            run.folder.update(status=Status.STARTING, **self._launcher.provenance())
            watch.check()
            if not self._cluster.nodes:
                self._may_go_on = False
                self._cluster.gather(key)
                self._may_go_on = True
            self._work(run)
            outcome: dict[str, Any] = {"status": Status.DONE}
        except Exception as error:
            outcome = self._outcome(error, run)
        watch.progress.failure = outcome.get("error")
        self._saving(partial(run.folder.update, ended=now(), **outcome))
        self._saving(partial(watch.enter, STOPPING))
        self._saving(partial(print, outcome.get("error") or f"{run.folder.path.name} is {outcome['status']}."))
        return str(outcome["status"])

    def _work(self, run: PendingRun) -> None:
        job, watch = run.job, self._watch
        if failure := self._failed_deployments.get(run.deployment):
            raise Failed(failure)
        target = _target(job)
        if self._deployment:
            self._deployment.share_with(run.folder)
        elif job.engine:
            try:
                self._deployment = deploy(job, run.folder, target, self._cluster, watch, self._batch.terminal_host)
            except Failed as error:
                self._failed_deployments[run.deployment] = str(error)
                raise
            self._sweeps = 0
        else:
            write_json(run.folder.plan_file, job.plan().to_json({}))
        served = Served.read(job.config.telemetry.folder) if job.config.telemetry.folder else None
        if deployment := self._deployment:
            target, view = deployment.addressed(target), launched_view(job, deployment)
        elif served:
            target, view = served.addressed(target), watch.call(partial(served.view, target.headers))
            served.describe_in(run.folder)
        else:
            view = watch.call(partial(view_by_urls, job.config.telemetry.urls.by_role, target.url))
        watch.progress.url = target.url
        if deployment and job.serve:
            with relaying(view, target.url, target.headers, deployment.client) as relay:
                Served.announce(run.folder, target, relay)
                watch.enter(SERVING)
                watch.sleep(float("inf"))
        run.folder.update(status=Status.RUNNING, url=target.url)
        from orchestrator.agent.measure import measure  # pandas is slow to import, and serve has no use for it

        self._sweeps += 1
        measure(job, target, run.folder, watch, deployment, view, salt=self._sweeps - 1)
        score(job.config, target, run.folder, watch)

    def _outcome(self, error: Exception, run: PendingRun) -> dict[str, Any]:
        """The first sign of trouble is often not its cause."""
        watch = self._watch
        if not isinstance(error, Stopped):
            time.sleep(LOG_GRACE_S)  # Slurm signals the engines and their agent at about the same moment
        try:
            self._cluster.check()
        except NodeLost as lost:
            error = error if watch.channel.stop_requested() else lost
        except Stopped:
            pass
        if isinstance(error, Stopped) or (not isinstance(error, NodeLost) and self._is_stopping):
            self._may_go_on = False
            return {"status": Status.INTERRUPTED, "stopped_by": self._stop_cause(error)}
        if self._reserve.disk_is_full() or getattr(error, "errno", None) in NO_ROOM:
            self._reserve.release()
            self._may_go_on = False
            return {"status": Status.FAILED, "error": full_disk_message(run.folder.path)}
        self._may_go_on &= not isinstance(error, NodeLost)
        if isinstance(error, Failed | BadInput):
            return {"status": Status.FAILED, "error": masked(str(error))}
        self._saving(partial(print, masked("".join(traceback.format_exception(error)))))
        cause = f"The node agent failed: {type(error).__name__}: {error}\n  Log: {self._batch.agent_log}"
        return {"status": Status.FAILED, "error": masked(cause)}

    @property
    def _is_stopping(self) -> bool:
        return self._watch.stop_wanted or self._cluster.signalled

    def _stop_cause(self, error: Exception) -> str:
        if isinstance(error, Stopped) and error.args:
            return str(error)
        if self._watch.channel.stop_requested():
            return ON_REQUEST
        number = self._watch.signals.stop
        return (
            self._launcher.why_ending() or f"A node agent got {signal.Signals(number).name if number else 'a signal'}."
        )

    def _close_deployment(self) -> None:
        if self._deployment:
            self._deployment.detach()
        self._deployment, self._watch.progress.states = None, {}
        self._cluster.close()

    def _saving(self, write: Callable[[], object]) -> None:
        """What is left to write must not keep the rest from being written, or the engines from being stopped."""
        for _ in range(2):
            try:
                write()
                return
            except (OSError, BadInput) as error:
                self._reserve.release()
                with contextlib.suppress(OSError):
                    print(f"Could not save: {error}")
            except Exception:  # a fault in one report must not cost the runs that are still to come
                with contextlib.suppress(OSError):
                    print(masked(traceback.format_exc()))
                return


@contextlib.contextmanager
def _gpus_as_in_the_terminal(batch: Batch) -> Iterator[None]:
    """For a preflight in a local agent, which otherwise sees no GPU, so that its routers and services take none."""
    if launcher_for(batch.launcher).remote:
        yield
        return
    del os.environ[INHERITED]
    os.environ.update({} if batch.terminal_gpus is None else {INHERITED: batch.terminal_gpus})
    try:
        yield
    finally:
        os.environ[INHERITED] = ""


def _target(job: Job) -> Target:
    """A deployment's has no URL yet."""
    config, engine_key = job.config, job.engine.api_key_env if job.engine else None
    headers, secrets = request_headers(config.workload, API_KEY_ENV if os.environ.get(API_KEY_ENV) else engine_key)
    if job.endpoint:
        return job.endpoint.target(headers, secrets, config.workload.extra_body)
    assert job.engine
    target = Target("", job.engine.served_name, config.model.shape.vocab, headers, secrets, config.workload.extra_body)
    return replace(target, min_tokens=job.engine.needs_min_tokens)
