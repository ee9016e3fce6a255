"""What the release at commit 660a841 wrote and offered. Only its host's name and paths were changed."""

import shutil

from tests.rigs.command import ROOT

RELEASE = ROOT / "tests/data/release_1"


def released_folders(tmp_path):
    """A copy of them all, since a comparison names its runs by relative paths."""
    return shutil.copytree(RELEASE, tmp_path / "study")
