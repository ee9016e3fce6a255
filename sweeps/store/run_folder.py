"""The run folder: its names, and its JSON files. Every file is replaced whole, so a reader never sees half of one."""

import contextlib
import errno
import json
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem
from sweeps.store.shapes import Info, check
from sweeps.store.shapes import damaged as damaged

FORMAT_VERSION = 1
DEFAULT_PARENT = Path("runs")
_OURS = (
    *("run.json", "plan.json", "points.json", "summary.csv", "requests.parquet", "telemetry.parquet"),
    *("report.html", "answer.txt", "verdict.json", "accuracy.json", "job.sbatch"),
    *("figures", "logs", "profiles", "replies"),
)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of path if the block ends well."""
    scratch = _scratch_for(path)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error.strerror) if isinstance(error, OSError) else f"not valid JSON: {error}"
        raise damaged(path, cause) from None


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Blames the file for content of the wrong shape."""
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(file, f"not as pdrun wrote it: {cause}") from None


def out_problems(out: str | None) -> Iterator[Problem]:
    if out is None:
        return
    fix = "choose another folder, or leave out unset to get a new one."
    if not out:
        yield Problem("out", "it is empty.", fix)
    elif any(mark in str(Path(out).absolute()) for mark in ("%j", "%t", "%a", "%A")):
        yield Problem("out", f"submitit would replace the % in {out} with a job's number.", fix)
    elif os.path.isfile(out):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        yield Problem("out", f"{out} is a file.", fix)
    elif "\0" in out:
        yield Problem("out", "it holds a NUL character.", fix)
    elif held := [name for name in _OURS if os.path.lexists(Path(out, name))]:
        yield Problem("out", f"{out} already holds a run ({held[0]}), which is never overwritten.", fix)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, out: str | Path | None, hint: str, info: dict[str, Any]) -> "RunFolder":
        """Claims the folder by creating run.json exclusively, so that two runs can never share one."""
        name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{file_name(hint)}_{secrets.token_hex(2)}"
        folder = cls(Path(DEFAULT_PARENT / name if out is None else out).absolute())
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            _create_whole(folder.info_file, json.dumps({"format_version": FORMAT_VERSION, **info}, indent=2))
        except OSError as error:
            cause = f"cannot start a run in {folder.path}: {error.strerror}."
            raise BadInput(Problem("out", cause, "set it to a new folder that you can write to.")) from None
        return folder

    @property
    def info_file(self) -> Path:
        return self.path / "run.json"

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def points_file(self) -> Path:
        return self.path / "points.json"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.csv"

    @property
    def requests_file(self) -> Path:
        return self.path / "requests.parquet"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    def log_file(self, process: str) -> Path:
        return self.path / "logs" / f"{process}.log"

    def info(self) -> dict[str, Any]:
        fix = "give the folder that holds a run's report.html, such as one under runs/."
        if not self.info_file.is_file():
            raise BadInput(Problem(str(self.path), "not a run folder: it has no run.json.", fix))
        info = read_json(self.info_file)
        version = info.get("format_version") if isinstance(info, dict) else None
        if not isinstance(version, int):
            raise BadInput(Problem(str(self.info_file), "not pdrun's: it has no format_version.", fix))
        if version > FORMAT_VERSION:
            cause = f"format {version} is newer than this pdrun's ({FORMAT_VERSION})."
            raise BadInput(Problem(str(self.info_file), cause, "upgrade pdrun."))
        check(self.info_file, info, Info)
        return dict(info)

    def refuse_outside_links(self) -> None:
        """Call it before writing into a folder that may have come from elsewhere."""
        inside = self.path.resolve()
        for parent, folders, files in os.walk(inside):
            for path in (Path(parent, name) for name in (*folders, *files)):
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
                    cause = "it is a link that leads out of the run folder, and pdrun writes only inside one."
                    raise BadInput(Problem(str(path), cause, "remove the link, or put a copy in its place."))

    def update(self, **changes: Any) -> None:
        self.replace(self.info() | changes)

    def replace(self, info: dict[str, Any]) -> None:
        write_json(self.info_file, info)


def _create_whole(path: Path, text: str) -> None:
    """Raises FileExistsError. A link is exclusive too, and a kill cannot leave it empty."""
    scratch = _scratch_for(path)
    try:
        scratch.write_text(text, encoding="utf-8")
        os.link(scratch, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # a file system without links
            raise
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    finally:
        scratch.unlink(missing_ok=True)


def _scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")  # a pid is not unique among nodes


def file_name(text: str) -> str:
    return "".join(char if char.isalnum() or char in "-_." else "-" for char in text)[:60]
