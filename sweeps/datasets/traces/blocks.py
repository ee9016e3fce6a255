"""A trace's hash ids: which blocks of its prompts are equal, and how many tokens a block has."""

import itertools
import re
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sweeps.datasets.spelling import json_number
from sweeps.datasets.text import bad_file, bad_line, shown
from sweeps.datasets.types import BLOCK_TOKENS

MAX_BLOCKS = 200_000_000
_MEND = "correct or remove the row."


class BlockIds:
    def __init__(self) -> None:
        self.rows: list[list[int] | None] = []
        self._dense: dict[Hashable, int] = {}
        self._fresh: Iterator[int] = itertools.count()

    def add(self, path: Path, line: int, ids: object, scope: Hashable) -> None:
        """Ids are equal only within one scope."""
        if isinstance(ids, str):  # a cell of a CSV file
            ids = re.findall(r"[\w.+-]+", ids)
        if ids is None:
            self.rows.append(None)
            return
        if not isinstance(ids, list):
            raise bad_line(path, line, f"hash_ids is {shown(ids)}, which is not a list.", _MEND)
        keys: list[Hashable] = [block if type(block) is int else _hash_id(path, line, block) for block in ids]
        if scope is not None:
            keys = [(scope, key) for key in keys]
        self.rows.append([self._dense.setdefault(key, len(self._dense)) for key in keys])

    def filled(self, path: Path, ids: list[list[int]], lengths: NDArray[np.int64], size: int) -> list[list[int]]:
        """An id for every block. What the file gives no id is unique to its request."""
        counts = self._counts(path, lengths, size)
        return [
            known if len(known) == count else self._fill(known, count) for known, count in zip(ids, counts, strict=True)
        ]

    def minted(
        self, path: Path, kept: list[tuple[int | None, int]], lengths: NDArray[np.int64], size: int
    ) -> list[list[int]]:
        """For a trace with no ids. Each request keeps so many tokens of the prompt of some earlier row."""
        rows: list[list[int]] = []
        for (earlier, tokens), count in zip(kept, self._counts(path, lengths, size), strict=True):
            rows.append(self._fill([] if earlier is None else rows[earlier][: tokens // size], count))
        return rows

    def _counts(self, path: Path, lengths: NDArray[np.int64], size: int) -> list[int]:
        counts = -(-lengths // size)
        if counts.sum() > MAX_BLOCKS:
            raise bad_file(path, f"its prompts have over {MAX_BLOCKS:,} blocks.", "set workload.trace_limit.")
        self._fresh = itertools.count(len(self._dense))
        return list(counts.tolist())

    def _fill(self, known: list[int], count: int) -> list[int]:
        return [*known[:count], *itertools.islice(self._fresh, max(0, count - len(known)))]


def block_tokens(
    path: Path, counts: NDArray[np.int64], lengths: NDArray[np.int64], lines: NDArray[np.int64], given: int | None
) -> int:
    """The size at which every prompt has its count of ids, whether or not a last, partial block has one."""
    if not len(counts):
        return given or BLOCK_TOKENS
    tightest = int(np.ceil((lengths / np.maximum(counts, 1))[counts.argmax()]))
    # Mooncake's, else the largest power of two, else what the longest prompt suggests.
    sizes = [given] if given else [BLOCK_TOKENS, *(2**power for power in range(14, -1, -1)), tightest]
    readings = [
        (size, needed)
        for round_up in (1, 0)
        for size in sizes
        for needed in [(lengths + round_up * (size - 1)) // size]
    ]
    size, needed = max(readings, key=lambda reading: int((reading[1] == counts).sum()))
    if (wrong := needed != counts).any():
        row = wrong.argmax()
        cause = (
            f"{lengths[row]} input tokens need {needed[row]} hash_ids in blocks of {size}, and there are {counts[row]}."
        )
        raise bad_line(path, lines[row], cause, "correct or remove the row, or set workload.trace_block_tokens.")
    return size


def _hash_id(path: Path, line: int, value: object) -> Hashable:
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,99}", value):
        return int(value)  # a float would merge 64-bit hashes
    if isinstance(value, str) and re.fullmatch(r"(0x)?[0-9a-fA-F]{8,128}", value):
        return value
    number = json_number(value, whole=True)
    if number is None or abs(number) > 2**53:
        raise bad_line(path, line, f"hash_ids holds {shown(value)}, which is not a whole number or a hash.", _MEND)
    return int(number)
