"""What the JSON files of a run folder must look like. Keys that are not named here may hold anything."""

from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from engines.problems import BadInput, Problem

Number = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class SavedPlan(TypedDict):
    arguments: list[str]
    config: dict[str, Any]


class _Status(TypedDict):
    status: str


class Info(_Status, total=False):
    topology: str
    engine: str
    model: str | None
    source: str
    hardware: str | None
    workload: str | None
    gpus: Count | None
    name: str | None
    note: str | None
    error: str | None
    stopped_by: str | None
    command: str
    started: str
    ended: str | None
    working_directory: str
    deployment_of: str
    rerun_of: str
    sweep_attempts: Count
    trace_rate: Number | None
    runs: list[str]
    baseline: list[str]
    hosts: list[str]
    warnings: list[str]
    forced: list[str]
    varied: list[str]
    resumed: list[str]
    error_band_reasons: list[str]
    planned: dict[str, dict[str, Any]]
    plan: SavedPlan
    config: dict[str, Any]
    model_size: dict[str, Any] | None
    versions: dict[str, str | None]
    inputs: dict[str, str]


class Process(TypedDict):
    name: str
    role: str
    node: str | int
    gpus: list[str | int]
    argv: list[str]
    env: dict[str, str]


class Plan(TypedDict):
    processes: list[Process]


class Counts(TypedDict):
    """Among a point's figures."""

    point: Count
    requests: Count
    errors: Count
    flags: str


def check(file: Path, content: Any, shape: Any) -> None:
    try:
        msgspec.convert(content, shape)
    except (msgspec.ValidationError, RecursionError) as error:
        raise damaged(file, f"not as pdrun wrote it: {error}") from None


def damaged(file: Path, cause: str) -> BadInput:
    return BadInput(Problem(str(file), f"{cause}.", f"copy {file.name} back from a backup, or repeat the run."))
