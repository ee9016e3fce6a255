"""Names and numbers as people and spreadsheets write them. Config loading imports it: standard library only."""

import functools
import math
import re
import unicodedata

DECIMAL_MARKS = (".", ",")


def _number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '\u2019"), ",": str.maketrans(",", ".", ". '\u2019")}


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """ContextTokens, context_tokens and Context Tokens are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def read_number(text: str, decimal: str, whole: bool = False) -> float | None:
    """The value if `decimal` is the decimal mark and the other mark groups thousands; None if it cannot be that."""
    text = unicodedata.normalize("NFKC", text).strip()
    if not _PATTERNS[decimal].fullmatch(text):
        return None
    value = float(text.translate(_TO_PYTHON[decimal]))
    return value if math.isfinite(value) and (not whole or value.is_integer()) else None


def json_number(value: object, whole: bool = False) -> float | None:
    """A JSON number, also one in quotes if it can be read in one way only."""
    if isinstance(value, str):
        point, comma = (read_number(value, mark, whole) for mark in DECIMAL_MARKS)
        if "," not in value:
            return point
        return point if comma is None else comma if point is None else None
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1e300 < value < 1e300:
        return None
    return value if not whole or value == int(value) else None
