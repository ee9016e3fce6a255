"""A table's column of dates with times of day, read as seconds from the earliest."""

import contextlib
import re
import unicodedata
from datetime import datetime

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sweeps.datasets.columns import Column

DATE_ORDERS = ("dmy", "mdy")

_TIME = re.compile(
    r"(?<![\d:])T?([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d|60)(?:[.,](\d+))?)?(?![\d:])"
    r" ?(?:([AP])\.?M\b\.?)? ?((?:Z|UTC|GMT)?(?:([+-])(\d\d?):?(\d\d)?)?)",
    re.ASCII,
)
_NAMED = [
    layout.replace("%b", month).replace("%Y", year)
    for layout in ("%d %b %Y", "%b %d %Y")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
]
_CLEAR = ["%Y %m %d", "%Y %b %d", *_NAMED]
# 23/11/16 may also start with its year.
_LAYOUTS = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"], "ymd": ["%y %m %d"]}
_NOISE = re.compile(r"\b(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=\d)(?:ST|ND|RD|TH)\b|\bAT\b|[-/.,]")
_EXAMPLE = "write it like 2023-11-16 18:17:03.98, or remove the row."


def read_dates(column: Column, date_order: str | None) -> NDArray[np.float64]:
    if column.matches(r"^\d{4}-\d\d-\d\d[T ]\d\d:").all():
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                stamps = np.asarray(column.cells.cast(pa.timestamp("ns", zone)).cast(pa.int64()))
                return _from_earliest(*np.divmod(stamps, 10**9))

    dates, index, seconds, nanoseconds = _split(column)
    # Dates with dots are day first in every country that writes them.
    dotted = all(re.fullmatch(r"\d\d?\. ?\d\d?\. ?\d{4}\W*", date) for date in dates)
    orders = [date_order] if date_order else ["dmy"] if dotted else list(_LAYOUTS)
    readings = [np.array([_day(date, order) for date in dates])[index] for order in orders]
    possible = [_from_earliest(days * 86400 + seconds, nanoseconds) for days in readings if days.all()]
    if not possible:
        row = max(days.argmin() for days in readings)
        if any(_day(dates[index[row]], order) for order in _LAYOUTS):
            rule = f"workload.date_order={date_order}" if date_order else "the other rows"
            raise column.refuse(row, f"whose order of day and month does not fit {rule}.", _EXAMPLE)
        raise column.refuse(row, "which is not a date.", _EXAMPLE)
    # Only the gaps matter, so a trace within one day is never ambiguous.
    if any((other != possible[0]).any() for other in possible[1:]):
        fix = "set workload.date_order=dmy or workload.date_order=mdy."
        raise column.refuse((index != 0).argmax(), "and no row shows whether the day or the month comes first.", fix)
    return possible[0]


def _from_earliest(seconds: NDArray[np.int64], nanoseconds: NDArray[np.int64]) -> NDArray[np.float64]:
    """In two parts, because a float of seconds since 1970 would round the fraction."""
    since: NDArray[np.float64] = (seconds - seconds.min()) + nanoseconds / 1e9
    return since - float(since.min())


def _split(column: Column) -> tuple[list[str], NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The distinct dates; and for each row which of them it has, and its time of day in UTC."""
    dates: dict[str, int] = {}
    index, seconds, nanoseconds = np.empty((3, len(column.lines)), dtype=np.int64)
    zoned = None
    for row, cell in enumerate(cell for chunk in column.cells.chunks for cell in chunk.to_pylist()):
        text = unicodedata.normalize("NFKC", cell).upper()
        if not (time := _TIME.search(text)):
            raise column.refuse(row, "which is not a date with a time of day.", _EXAMPLE)
        hour, minute, second, fraction, half, zone, sign, zone_hours, zone_minutes = time.groups()
        if zoned is None:
            zoned = bool(zone)
        elif zoned != bool(zone):
            raise column.refuse(row, "but only some rows have a time zone.", "give one in every row, or in none.")
        hours = int(hour) % 12 + 12 * (half == "P") if half else int(hour)
        offset = int(sign + "1") * (int(zone_hours) * 60 + int(zone_minutes or 0)) if sign else 0
        index[row] = dates.setdefault(text[: time.start()] + " " + text[time.end() :], len(dates))
        seconds[row] = (hours * 60 + int(minute) - offset) * 60 + int(second or 0)
        nanoseconds[row] = int(fraction[:9].ljust(9, "0")) if fraction else 0
    return list(dates), index, seconds, nanoseconds


def _day(date: str, order: str) -> int:
    """The day's number, or 0 if this is no date in that order."""
    words = " ".join(_NOISE.sub(" ", date).split()).replace("SEPT ", "SEP ")
    words = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", words)
    for layout in _LAYOUTS[order] + _CLEAR:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, layout).toordinal()
    return 0
