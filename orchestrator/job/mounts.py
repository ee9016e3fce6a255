"""Which of the host's folders a container must see."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Mount | None":
        if not (match := re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", text)):
            return None
        source = str(Path(match[1]).expanduser().absolute())
        return cls(source, match[2] or source, match[3] == "ro")

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' * self.read_only}"

    @property
    def as_csv(self) -> str:
        """The --mount of Docker and of Apptainer."""
        line = io.StringIO()
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}", *["readonly"] * self.read_only]
        csv.writer(line, lineterminator="").writerow(fields)
        return line.getvalue()

    def on_host(self, path: str) -> str | None:
        """What a path in the container stands for, if it lies in this mount."""
        inside = Path(path)
        return str(self.source / inside.relative_to(self.target)) if inside.is_relative_to(self.target) else None


def in_order(mounts: Iterable[Mount]) -> list[Mount]:
    """The last for each target, and none before one that would cover it."""
    return sorted({mount.target: mount for mount in mounts}.values(), key=lambda mount: mount.target.count("/"))


def model_mounts(folder: str, given: Iterable[Mount]) -> list[Mount]:
    """A checkpoint's folder and every place that its links pass through, read-only.

    A hub snapshot's files link to the model's blobs, and those may link to a store that all models share.
    The folder may be one that exists only through a given mount.
    """
    source = next((found for mount in reversed(in_order(given)) if (found := mount.on_host(folder))), folder)
    files = (Path(parent, name) for parent, folders, names in os.walk(source) for name in (*folders, *names))
    links = (_behind(file, folder / file.relative_to(source)) for file in files if file.exists())
    needed = [Mount(source, folder, read_only=True), *itertools.chain.from_iterable(links)]
    kept: list[Mount] = []
    for mount in in_order(needed):
        if not any(_shows(other, mount) for other in kept):
            kept.append(mount)
    return kept


def _shows(outer: Mount, inner: Mount) -> bool:
    """Whether outer already puts inner's source at its target, with no link on the way."""
    return replace(outer, source=os.path.realpath(outer.source)).on_host(inner.target) == os.path.realpath(inner.source)


def _behind(outside: Path, inside: Path) -> Iterator[Mount]:
    """In the container a mount's parents are plain folders, so there `..` may lead elsewhere than on the host."""
    while outside.is_symlink():
        text = outside.readlink()
        outside, inside = outside.parent / text, Path(os.path.normpath(inside.parent / text))
        outside = outside.parent.resolve() / outside.name
        if inside.parent.parent.name == outside.parent.parent.name == "blobs":  # the store has 256 such folders
            source, target = outside.parent.parent, inside.parent.parent
        # A whole folder such as /opt or the home would hide the image's own.
        elif outside.is_dir() or inside.parent == Path.home() or len(inside.parts) <= 3:
            source, target = outside, inside
        else:
            source, target = outside.parent, inside.parent
        yield Mount(str(source), str(target), read_only=True)
