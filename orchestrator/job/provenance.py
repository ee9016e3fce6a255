"""What run.json says of a run before it starts: what it is, where it runs, and how to repeat it."""

import platform
import shlex
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.job.job import Job
from sweeps.store.run_info import Status

LIBRARIES = ("pdrun", "hydra-core", "submitit", "httptools", "uvloop", "pandas", "pyarrow")


def command_line(words: list[str]) -> str:
    """Without out, since a run's folder cannot be used twice."""
    return shlex.join(["pdrun", *(word for word in words if not word.lstrip("+").startswith("out="))])


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S%z")


def describe_run(config: Config, job: Job | None, command: str, varied: list[str]) -> dict[str, Any]:
    """job is None for a multirun's member that preflight refused. varied holds the overrides that set it apart."""
    endpoint, engine = (job.endpoint, job.engine) if job else (None, None)
    install = engine.serving.install if engine else None
    simulated = job.simulated if job else config.endpoint is None and config.engine.name == "sim"
    # An endpoint with telemetry has a known layout, and one that pdrun serves has known hardware too.
    bare, foreign = config.endpoint and not config.telemetry.attached, config.endpoint and not config.telemetry.folder
    return {
        "status": Status.DRY_RUN if config.dry_run else Status.PENDING,
        "error": None,
        "topology": "endpoint" if bare else config.topology.label,
        "engine": "endpoint" if bare else config.engine.name,
        "model": endpoint.model if endpoint and foreign else config.model.name or config.model.path,
        "model_size": config.model.size() if engine else None,
        "hardware": None if foreign else config.hardware.name,
        "source": "simulated" if simulated else "measured",
        "gpus": job.gpus if job else None,
        "workload": job.material.description if job and job.material else None,
        "first_token_from": engine.first_token_from if engine and config.topology.disaggregated else None,
        "trace_rate": job.material.trace_rate if job and job.material else None,
        "name": config.name,
        "note": config.note,
        "varied": varied,
        "command": command,
        "working_directory": str(Path.cwd()),
        "serve": bool(job and job.serve),
        "warnings": job.warnings if job else [],
        "forced": [warning for warning in job.warnings if warning.startswith("force=true")] if job else [],
        "inputs": job.material.hashes if job and job.material else {},
        "started": now(),
        "hosts": [platform.node()],
        "versions": {
            **{name: metadata.version(name) for name in LIBRARIES},
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            **(install.versions if install else {}),
        },
        "config": asdict(config),
    }
