"""What can be told from the config alone."""

import os
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from engines.problems import Problem
from engines.process import API_KEY_ENV
from engines.settings import limit_problems
from engines.topology import ROLES, Role
from orchestrator.config.schema import Config
from orchestrator.config.secrets import secret_problems
from orchestrator.masking import expanded
from sweeps.settings import Workload


def config_problems(config: Config) -> Iterator[Problem]:
    yield from (out_of_range := list(limit_problems(config)))
    if not any(problem.key.startswith(("workload.", "load.")) for problem in out_of_range):  # these compute with them
        yield from config.workload.problems()
        yield from config.load.problems(config.workload)
    yield from config.launcher.problems()
    yield from secret_problems(config)
    yield from _header_problems(config.workload)
    yield from config.sizing.problems(bool(config.workload.trace))
    if config.endpoint is not None:
        yield from _endpoint_problems(config.endpoint)
        return
    yield from config.topology.problems()
    if config.gpus is not None:
        fix = "remove it; to choose GPUs, use launcher.visible_devices."
        yield Problem("gpus", "it describes an endpoint; a launched run counts the GPUs of its topology.", fix)


def config_warnings(config: Config) -> Iterator[str]:
    """Not errors, so that one set of overrides can serve both kinds of topology."""
    for name in ROLES:
        if name not in config.topology.roles and getattr(config.topology, name) != Role():
            yield f"topology.{name}.* has no effect on {config.topology.label}, which has no {name} workers."


def _header_problems(workload: Workload) -> Iterator[Problem]:
    for name, value in workload.headers.items():
        if not is_header_value(expanded(value) or value):
            fix = "remove its line breaks, and percent-encode other characters."
            yield Problem(f"workload.headers.{name}", "a header's value must be one line of ASCII.", fix)
    for name in (*workload.headers, *workload.header_env):
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or name.lower() in ("content-length", "transfer-encoding"):
            yield Problem("workload.headers", f"'{name}' is not a header that can be set.", "remove it.")
    for name, variable in workload.header_env.items():
        if not is_header_value(os.environ.get(variable, "").strip()):  # it may be the secret itself, so it is not shown
            cause = "the environment variable that it names is not set, or is not one line of ASCII."
            yield Problem(f"workload.header_env.{name}", cause, "export the value, and give the variable's name here.")


def is_header_value(value: str) -> bool:
    return bool(re.fullmatch(r"[ -~]+", value))


def _endpoint_problems(endpoint: str) -> Iterator[Problem]:
    if "@" in endpoint or "?" in endpoint:
        cause = "the URL has credentials or a query, which would be written to the run folder."
        yield Problem("endpoint", cause, f"give the base URL, and export the key as {API_KEY_ENV}.")
        return
    try:
        address = urlsplit(endpoint)
        usable = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", endpoint):
        yield Problem("endpoint", f"'{endpoint}' is not an http or https URL.", "write it like http://127.0.0.1:8000.")
