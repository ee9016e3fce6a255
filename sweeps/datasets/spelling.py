"""Names and numbers as people and spreadsheets write them. Config loading imports it: standard library only."""

import functools
import math
import re
import unicodedata
from decimal import Decimal

DECIMAL_MARKS = (".", ",")
GROUP_MARKS = {".": "[, '\u2019]", ",": "[. '\u2019]"}
"""For each decimal mark, what may part the thousands."""
NUMBERS = {
    mark: rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    for mark, group in GROUP_MARKS.items()
}


class _PlainName(str):
    written: str


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """ContextTokens, context_tokens and Context Tokens are one name."""
    plain = _PlainName(re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()))
    plain.written = name.strip()
    return plain


def as_written(key: str) -> str:
    """A record's key as its file spells it, for messages."""
    return key.written if isinstance(key, _PlainName) else key


def read_number(text: str, decimal: str, whole: bool = False) -> float | None:
    """The value if `decimal` is the decimal mark and the other mark groups thousands; None if it cannot be that."""
    text = unicodedata.normalize("NFKC", text).strip()
    if not re.fullmatch(NUMBERS[decimal], text):
        return None
    value = float(re.sub(GROUP_MARKS[decimal], "", text).replace(decimal, "."))
    return value if math.isfinite(value) and (not whole or value.is_integer()) else None


def json_number(value: object, whole: bool = False) -> float | None:
    """A JSON number, also one in quotes if it can be read in one way only."""
    if isinstance(value, str):
        point, comma = (read_number(value, mark, whole) for mark in DECIMAL_MARKS)
        if "," not in value:
            return point
        return point if comma is None else comma if point is None else None
    if isinstance(value, Decimal):  # as ijson gives it
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1e300 < value < 1e300:
        return None
    return value if not whole or value == int(value) else None
