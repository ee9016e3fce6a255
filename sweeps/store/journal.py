"""The later points of a long sweep, each in small files of its own until the sweep ends.

Rewriting the run's files at every point would take time that grows with the square of their number.
"""

from pathlib import Path
from typing import Any

from sweeps.store.run_folder import RunFolder, damaged, read_json

JOURNAL = ".points"
REWRITTEN_POINTS = 16
"""So many go straight into the run's files."""


def entry(file: Path, point: int) -> Path:
    """Where that point's part of the file waits."""
    (file.parent / JOURNAL).mkdir(exist_ok=True)
    return file.parent / JOURNAL / f"{point}.{file.name}"


def entries(file: Path) -> dict[int, Path]:
    """By point, in order."""
    found = (file.parent / JOURNAL).glob(f"[0-9]*.{file.name}")
    numbered = ((path.name.partition(".")[0], path) for path in found)
    return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))


def saved_points(folder: RunFolder) -> list[Any]:
    """Those of points.json, and then the journal's."""
    points, waiting = read_json(folder.points_file), entries(folder.points_file)
    if not isinstance(points, list):
        raise damaged(folder.points_file, "not as pdrun wrote it: it is not a list of points")
    while len(points) in waiting:
        points.append(read_json(waiting[len(points)]))
    return points
