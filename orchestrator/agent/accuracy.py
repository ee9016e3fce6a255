"""Runs lm-evaluation-harness, in its own interpreter."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import IO, Any

from orchestrator.agent.watch import Watch
from orchestrator.config.schema import Config
from orchestrator.job.channel import SCORING
from orchestrator.masking import masked
from orchestrator.node.errors import Failed
from sweeps.accuracy.replies import save_lines
from sweeps.accuracy.scores import Score, save_scores, scores_file
from sweeps.accuracy.settings import Accuracy
from sweeps.client.target import Target
from sweeps.store.run_folder import RunFolder

POLL_S = 0.2
TAIL_BYTES = 4000
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_MININTERVAL": "2"}


class HarnessFailed(Exception):
    pass


def score(config: Config, target: Target, folder: RunFolder, watch: Watch) -> None:
    """After the sweep, whose prefix caches it would otherwise fill."""
    if not config.accuracy.tasks or scores_file(folder).exists():
        return
    doing = f"Scoring {', '.join(Path(task).stem for task in config.accuracy.tasks)}"
    watch.enter(SCORING, doing)
    log = folder.log_file("accuracy")
    log.parent.mkdir(exist_ok=True)
    server: dict[str, Any] = {"url": f"{target.url}{target.root}", "model": target.model, "headers": target.headers}
    server["secrets"] = target.secrets
    with log.open("w+b") as output:

        def wait(seconds: float) -> None:
            line = last_line(output)
            watch.progress.note = f"{doing}: {line}" if line.startswith("Requesting API") else doing
            watch.sleep(seconds)

        try:
            outcome = run_harness(config.accuracy, output, wait, server)
            if not outcome.get("scores"):
                raise HarnessFailed(
                    f"gave no score: {outcome.get('missing') or outcome.get('unknown') or 'see its log'}"
                )
        except HarnessFailed as error:
            watch.check()  # a worker that died is the better explanation
            fix = "if prompts were too long, raise accuracy.max_len. `pdrun resume` scores it again."
            raise Failed(f"lm-evaluation-harness {error}\n  Log: {log}\n  Fix: {fix}") from None
    if config.load.save_replies:
        save_lines(folder, "accuracy", outcome["replies"])
    save_scores(folder, outcome["harness"], [Score(**own) for own in outcome["scores"]])


def run_harness(
    settings: Accuracy, log: IO[bytes], wait: Callable[[float], None], server: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Raises HarnessFailed with what became of it. It ends when its input closes, so it cannot outlive this process."""
    program = resources.files("sweeps.accuracy").joinpath("harness.py").read_text()
    argv = [settings.python or sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{program}"]
    env = os.environ | _QUIET | ({"no_proxy": "*"} if server else {})  # its data was fetched in preflight
    deadline = time.monotonic() + settings.timeout_s
    with (
        tempfile.TemporaryFile() as result,
        subprocess.Popen(argv, bufsize=0, stdin=subprocess.PIPE, stdout=result, stderr=log, env=env) as harness,
    ):
        try:
            with contextlib.suppress(BrokenPipeError):
                assert harness.stdin
                harness.stdin.write(f"{json.dumps(asdict(settings) | {'server': server})}\n".encode())
            while harness.poll() is None:
                if time.monotonic() > deadline:
                    raise HarnessFailed(f"did not finish within accuracy.timeout_s={settings.timeout_s:g}.")
                wait(POLL_S)
        finally:
            harness.kill()
        result.seek(0)
        try:
            outcome = dict(json.load(result))
        except ValueError:
            raise HarnessFailed(f"exited with status {harness.returncode}. {last_line(log)}") from None
    if "error" in outcome:
        raise HarnessFailed(f"failed: {outcome['error']}")
    return outcome


def last_line(log: IO[bytes]) -> str:
    tail = os.pread(log.fileno(), TAIL_BYTES, max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES))
    return masked("".join(tail.decode(errors="replace").strip().splitlines()[-1:]))
