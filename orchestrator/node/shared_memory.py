"""System V objects and /dev/shm files, which outlive the processes that made them, and hold memory until removed."""

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

SHM = Path("/dev/shm")
_PROC = Path("/proc")
_IPC_RMID = 0
_GETPID = 11
_KEY_MASK = 2**20 - 1  # an engine takes the other bits from a folder's device and inode, which no plan knows
_ID_COLUMNS = {"msg": "msqid", "sem": "semid", "shm": "shmid"}

_Row = dict[str, int]


class Leftovers:
    """Removes only what appeared after it was noted, belongs to this user, and is in use by no living process."""

    def __init__(self, shm: Path = SHM) -> None:
        self._shm = shm
        self._objects_before: dict[int, set[tuple[str, int]]] = {}
        self._files_before: dict[str, set[tuple[Path, int]]] = {}

    def note(self, ipc_keys: Iterable[int], shm_patterns: Iterable[str]) -> None:
        """Call it just before starting the process that may make these."""
        for key in ipc_keys:
            self._objects_before.setdefault(key, {(kind, row["id"]) for kind, row in _objects(key)})
        for pattern in shm_patterns:
            self._files_before.setdefault(pattern, self._files(pattern))

    def remove(self) -> None:
        """Call it once those processes have ended. It never raises, so that the rest of a teardown goes on."""
        for key, known in self._objects_before.items():
            for kind, row in _objects(key):
                if (kind, row["id"]) not in known and row["cuid"] == os.geteuid() and not _is_used(kind, row):
                    _remove_object(kind, row["id"])
        found = {pattern: self._files(pattern) for pattern in self._files_before}
        held = set(_held_paths()) if any(found.values()) else set()
        for pattern, files in found.items():
            living = {_owner(path) for path, _ in files if str(path) in held}
            for path, _ in files - self._files_before[pattern]:
                if _owner(path) not in living:
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _files(self, pattern: str) -> set[tuple[Path, int]]:
        """This user's, each with its inode: an engine may replace an old file with its own."""
        files = set()
        with contextlib.suppress(OSError):
            for path in self._shm.resolve().iterdir():
                with contextlib.suppress(OSError):
                    if path.match(pattern) and (status := path.lstat()).st_uid == os.geteuid():
                        files.add((path, status.st_ino))
        return files


def _owner(path: Path) -> str:
    """The files that a living instance has closed for now begin with the same word as those that it holds."""
    return path.name.partition("_")[0]


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:  # not Linux, another user's process, or one that has just ended
        return []


def _objects(key: int) -> Iterator[tuple[str, _Row]]:
    for kind, id_column in _ID_COLUMNS.items():
        header, *lines = _lines(_PROC / "sysvipc" / kind) or [""]
        for line in lines:
            row = dict(zip(header.split(), map(int, line.split()), strict=False))
            if row["key"] and row["key"] & _KEY_MASK == key & _KEY_MASK:  # every private object has the key 0
                yield kind, row | {"id": row[id_column]}


def _is_used(kind: str, row: _Row) -> bool:
    """Queues and semaphores are never opened, so the only trace of a user is the last process to touch them."""
    if kind == "shm":
        return row["nattch"] > 0
    users = (row["lspid"], row["lrpid"]) if kind == "msg" else (ctypes.CDLL(None).semctl(row["id"], 0, _GETPID),)
    return any(pid > 0 and (_PROC / str(pid)).exists() for pid in users)


def _remove_object(kind: str, number: int) -> None:
    libc = ctypes.CDLL(None)
    if kind == "sem":
        libc.semctl(number, 0, _IPC_RMID)
    else:
        getattr(libc, f"{kind}ctl")(number, _IPC_RMID, None)


def _held_paths() -> Iterator[str]:
    """What any process that we can see has open or mapped, or listens at."""
    yield from (line.split(maxsplit=7)[-1] for line in _lines(_PROC / "net" / "unix"))
    for process in _PROC.glob("[0-9]*"):
        yield from (line.split(maxsplit=5)[-1] for line in _lines(process / "maps"))
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    yield str(descriptor.readlink())
