"""A container that has only the planned mounts can open every file of the model."""

import os
from pathlib import Path

import pytest

from orchestrator.job.mounts import Mount, model_mounts


def read_inside(mounts, path):
    """Follows links as a container would, in which all but the mounts are plain, empty folders."""
    for _ in range(10):
        outside = Path(next(found for mount in reversed(mounts) if (found := mount.on_host(path))))
        if not outside.is_symlink():
            return outside.read_text()
        path = os.path.normpath(Path(path).parent / outside.readlink())
    raise AssertionError("a loop")


def link(path, to):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(to)


@pytest.fixture
def snapshot(tmp_path):
    """Of a hub cache with 40 shards in its shared store."""
    model = tmp_path / "hub/models--a--b"
    for index in range(40):
        stored = tmp_path / f"hub/blobs/{index:02}/hash"
        stored.parent.mkdir(parents=True)
        stored.write_text(f"shard {index}")
        link(model / f"blobs/{index}", f"../../blobs/{index:02}/hash")
        link(model / f"snapshots/abc/{index}.safetensors", f"../../blobs/{index}")
    return model / "snapshots/abc"


def test_a_snapshot_with_shared_blobs_needs_three_read_only_mounts(snapshot):
    mounts = model_mounts(str(snapshot), [])
    assert read_inside(mounts, f"{snapshot}/39.safetensors") == "shard 39"
    assert [mount.read_only for mount in mounts] == [True] * 3


def test_a_link_to_a_snapshot_and_a_folder_of_links_are_followed(snapshot, tmp_path):
    link(tmp_path / "a/b/c/current", snapshot)
    link(tmp_path / "shortcut", tmp_path / "hub")
    link(tmp_path / "picked/7.safetensors", tmp_path / "shortcut/models--a--b/snapshots/abc/7.safetensors")
    link(tmp_path / "picked/dangling", "nowhere")
    link(tmp_path / "picked/loop", "loop")
    for folder in (tmp_path / "a/b/c/current", tmp_path / "picked"):
        assert read_inside(model_mounts(str(folder), []), f"{folder}/7.safetensors") == "shard 7"


def test_a_folder_that_exists_only_through_a_mount_has_its_links_followed(snapshot):
    mounts = model_mounts("/srv/models/own/abc", [Mount(str(snapshot.parent), "/srv/models/own")])
    assert read_inside(mounts, "/srv/models/own/abc/3.safetensors") == "shard 3"
