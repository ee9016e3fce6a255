"""Checks accuracy.tasks before any weights load. That also fetches their data, for nodes that have no network."""

import difflib
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from engines.problems import Problem
from orchestrator.display import say
from orchestrator.job.job import Job
from sweeps.accuracy.settings import Accuracy

_checked: dict[str, list[Problem]] = {}
"""By the settings, which the runs of a multirun mostly share."""


def accuracy_problems(job: Job) -> Iterator[Problem]:
    config, settings = job.config, job.config.accuracy
    if not settings.tasks:
        return
    if job.serve:
        fix = "remove it, and score the deployment once it is up: pdrun endpoint=DIR accuracy.tasks=..."
        yield Problem("accuracy.tasks", "serve measures nothing.", fix)
        return
    if job.simulated or config.model.dummy_weights:
        job.warnings.append("There are no real weights, so the scores of accuracy.tasks mean nothing.")
    if settings.python and not shutil.which(settings.python):
        yield Problem("accuracy.python", f"{settings.python} is not a program.", "give the harness's bin/python.")
    elif missing := [task for task in settings.tasks if task.endswith((".yaml", ".yml")) and not Path(task).is_file()]:
        yield Problem("accuracy.tasks", f"there is no file {missing[0]}.", "correct the path.")
    elif not config.dry_run:
        if repr(settings) not in _checked:
            _checked[repr(settings)] = list(_task_problems(settings))
        yield from _checked[repr(settings)]


def _task_problems(settings: Accuracy) -> Iterator[Problem]:
    from orchestrator.agent.accuracy import HarnessFailed, run_harness

    say(f"Loading {', '.join(settings.tasks)} in lm-evaluation-harness.")
    try:
        with tempfile.TemporaryFile() as log:
            found = run_harness(settings, log, time.sleep)
    except (HarnessFailed, OSError) as error:
        fix = "check the task's file, and that its data set can be fetched from here or is in the hub's cache."
        yield Problem("accuracy.tasks", f"lm-evaluation-harness {error}", fix)
        return
    if "missing" in found:
        python = settings.python or sys.executable
        cause = f"lm-evaluation-harness is not installed for {python} ({found['missing']})."
        yield Problem("accuracy.tasks", cause, f"{python} -m pip install 'lm-eval[api]', or set accuracy.python.")
    for name in found.get("unknown", ()):
        near = difflib.get_close_matches(name, found["known"], 3)
        fix = f"did you mean {' or '.join(near)}?" if near else "`lm-eval ls tasks` lists them; or give a task's file."
        yield Problem("accuracy.tasks", f"lm-evaluation-harness has no task '{name}'.", fix)
    if names := found.get("not_generated"):
        cause = (
            f"{names[0]} scores the likelihood of given text, so decode and the KV transfer would have no part in it."
        )
        yield Problem("accuracy.tasks", cause, "choose a task that generates, such as gsm8k or mmlu_generative.")
    if names := found.get("runs_code"):
        cause = f"{names[0]} runs the code that the model writes, which pdrun does not allow."
        yield Problem("accuracy.tasks", cause, "run the harness yourself, in a sandbox, against `pdrun serve`.")
