"""What a deployment leaves in shared memory is removed, and nothing else is."""

import contextlib
import ctypes
import mmap
import os
import random
import socket
import sys

import pytest

from orchestrator.node.shared_memory import Leftovers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="System V objects are listed in /proc")
LIBC = ctypes.CDLL(None)
LIBC.shmat.restype = ctypes.c_void_p
CREATE = 0o1600
GET = {
    "msg": lambda key, flags: LIBC.msgget(key, flags),
    "sem": lambda key, flags: LIBC.semget(key, 1, flags),
    "shm": lambda key, flags: LIBC.shmget(key, 4096, flags),
}


def exists(kind, key):
    return GET[kind](key, 0) >= 0


@pytest.fixture
def key():
    """With the top bit set, which the kernel prints as a negative number."""
    key = random.SystemRandom().randrange(2**31, 2**32 - 1)
    assert not any(exists(kind, key) for kind in GET)
    yield key
    LIBC.msgctl(GET["msg"](key, 0), 0, None)
    LIBC.semctl(GET["sem"](key, 0), 0, 0)
    LIBC.shmctl(GET["shm"](key, 0), 0, None)


@pytest.mark.parametrize("kind", GET)
@pytest.mark.parametrize("was_there", [False, True])
def test_only_a_new_object_is_removed(kind, key, was_there):
    leftovers = Leftovers()
    if was_there:
        GET[kind](key, CREATE)
    leftovers.note([key % 2**20], [])
    assert GET[kind](key, CREATE) >= 0
    leftovers.note([key % 2**20], [])  # a later process that names it too does not make it an old one
    leftovers.remove()
    assert exists(kind, key) == was_there


def test_an_object_in_use_is_kept(key):
    leftovers = Leftovers()
    leftovers.note([key], [])
    address = LIBC.shmat(GET["shm"](key, CREATE), None, 0)
    assert LIBC.msgsnd(GET["msg"](key, CREATE), (ctypes.c_long * 2)(1, 0), 8, 0) == 0
    assert LIBC.semop(GET["sem"](key, CREATE), (ctypes.c_short * 3)(0, 1, 0), 1) == 0
    leftovers.remove()
    LIBC.shmdt(ctypes.c_void_p(address))
    assert all(exists(kind, key) for kind in GET)


def test_only_new_files_that_match_and_are_unused_are_removed(tmp_path):
    for name in ("old.7", "replaced.7"):
        (tmp_path / name).write_text("x")
    leftovers = Leftovers(tmp_path)
    leftovers.note([], ["*.7"])
    for name in ("new.7", "other.8", "open.7", "mapped.7", "draft"):
        (tmp_path / name).write_text("x")
    (tmp_path / "draft").replace(tmp_path / "replaced.7")
    with contextlib.ExitStack() as held:
        held.enter_context((tmp_path / "open.7").open())
        with (tmp_path / "mapped.7").open("r+b") as file:
            held.enter_context(mmap.mmap(file.fileno(), 1))
        leftovers.remove()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mapped.7", "old.7", "open.7", "other.8"]


def test_the_closed_files_of_a_living_instance_are_kept(tmp_path):
    with (tmp_path / "theirs_0_requests").open("w"):
        leftovers = Leftovers(tmp_path)
        leftovers.note([], ["*_0_*"])
        for name in ("theirs_0_prompts", "ours_0_prompts"):
            (tmp_path / name).touch()
        leftovers.remove()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["theirs_0_prompts", "theirs_0_requests"]


def test_a_socket_is_kept_while_it_is_listened_at(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    leftovers = Leftovers(folder)
    leftovers.note([], ["*.sock"])
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "a.sock"))
        leftovers.remove()
        assert (folder / "a.sock").exists()
    leftovers.remove()
    assert not (folder / "a.sock").exists()


def test_what_belongs_to_another_user_is_kept(tmp_path, key, monkeypatch):
    leftovers = Leftovers(tmp_path)
    leftovers.note([key], ["*"])
    (tmp_path / "theirs").touch()
    GET["msg"](key, CREATE)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    leftovers.remove()
    assert (tmp_path / "theirs").exists()
    assert exists("msg", key)
