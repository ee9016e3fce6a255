"""The rows of a trace as sessions, whose turns wait for each other and build on a growing context."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sweeps.datasets.traces.cells import NESTED, Cells
from sweeps.datasets.traces.links import MAIN, Recorded, link_session
from sweeps.datasets.traces.times import Times
from sweeps.datasets.types import Link

FEW_TURNS = 5
MOSTLY = 0.9


@dataclass(frozen=True)
class Order:
    """The rows in the order of a Trace."""

    rows: NDArray[np.int64]
    arrival_s: NDArray[np.float64]
    timed: bool
    links: list[Link] | None = None
    starts: list[int] | None = None
    previous: list[int | None] | None = None
    """For each place in rows, that of the same agent's last request."""


def has_sessions(cells: Cells, times: Times, chosen: bool | None) -> bool:
    if chosen is not None or not {"session", "parent"} & cells.keys.keys():
        return bool(chosen)
    return NESTED in cells.all_keys or bool(np.isnan(times.start_s).any() or not np.isnan(times.delay_s).all())


def by_time(cells: Cells, times: Times, kept: NDArray[np.int64]) -> Order:
    """Each request on its own. Where there are only delays, each counts from the row above."""
    seconds = times.start_s[kept]
    if not (timed := not np.isnan(seconds).all()):
        seconds = np.nancumsum(times.delay_s)[kept]
    elif "time" in cells.columns:
        cells.columns["time"].refuse_any(np.isnan(times.start_s), "", "correct or remove the row.")
    order = np.argsort(seconds, kind="stable")
    return Order(kept[order], seconds[order] - seconds.min(), timed or bool(seconds.any()))


def by_session(cells: Cells, times: Times, kept: NDArray[np.int64]) -> Order:
    sessions: dict[object, list[int]] = {}
    names = _session_names(cells, len(times.start_s))
    for row in kept.tolist():
        sessions.setdefault(names[row] or row, []).append(row)
    start_s, duration_s, delay_s = (each.tolist() for each in (times.start_s, times.duration_s, times.delay_s))
    groups = [
        rows if np.isnan(times.start_s[rows]).any() else sorted(rows, key=start_s.__getitem__)
        for rows in sessions.values()
    ]
    arrival_s = times.start_s[[rows[0] for rows in groups]]
    # Weka's times count from each session's own start.
    timed = not np.isnan(arrival_s).all() and not (NESTED in cells.all_keys and cells.keys["time"] == "t")
    if timed and np.isnan(arrival_s).any():
        row = groups[int(np.isnan(arrival_s).argmax())][0]
        raise cells.columns["time"].refuse(row, "", "give a time in the first row of every session, or in none.")
    arrival_s = arrival_s - arrival_s.min() if timed else np.zeros(len(groups))
    groups = [groups[place] for place in np.argsort(arrival_s, kind="stable")]

    agents = cells.columns["agent"].cells.tolist() if "agent" in cells.columns else [MAIN] * len(start_s)
    links: list[Link] = []
    previous: list[int | None] = []
    for rows in groups:
        main = MAIN if NESTED in cells.all_keys else agents[rows[0]]
        own = [MAIN if agents[row] == main else agents[row] for row in rows]
        links += link_session(
            [Recorded(agent, start_s[row], duration_s[row], delay_s[row]) for agent, row in zip(own, rows, strict=True)]
        )
        last: dict[str, int] = {}
        for agent in own:
            previous.append(last.get(agent))
            last[agent] = len(previous) - 1
    starts = [0, *itertools.accumulate(map(len, groups))]
    return Order(np.concatenate(groups), np.sort(arrival_s), timed, links, starts, previous)


def _session_names(cells: Cells, count: int) -> list[str]:
    if "session" in cells.columns:
        return list(cells.columns["session"].cells.tolist())
    if not {"id", "parent"} <= cells.columns.keys():
        return [""] * count
    roots: dict[str, str] = {}
    pairs = zip(cells.columns["id"].cells.tolist(), cells.columns["parent"].cells.tolist(), strict=True)
    return [roots.setdefault(own, roots.get(parent, own)) for own, parent in pairs]


def holds_whole_prompts(
    cells: Cells, previous: list[int | None], inputs: NDArray[np.int64], ids: list[list[int]] | None
) -> bool:
    """Or else only what each turn adds, as aiperf's files do."""
    pairs = [(earlier, row) for row, earlier in enumerate(previous) if earlier is not None]
    if not pairs or NESTED in cells.all_keys or "cached" in cells.keys or "parent" in cells.keys:
        return True
    if ids:
        return sum(bool(ids[row]) and ids[row][:1] == ids[earlier][:1] for earlier, row in pairs) > len(pairs) / 2
    growing = sum(inputs[row] > inputs[earlier] for earlier, row in pairs) >= MOSTLY * len(pairs)
    return bool(growing) and (len(pairs) >= FEW_TURNS or "delay" not in cells.keys)
