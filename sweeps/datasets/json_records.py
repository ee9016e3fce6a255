"""The objects of a JSON Lines file or of a JSON array, one at a time, each with its line."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ijson

from sweeps.datasets.spelling import plain_name
from sweeps.datasets.text import bad_line, shown, split

Record = dict[str, Any]
"""Its keys are plain names."""

# Up to 20 lines of title. One with a quoted key is a damaged record instead.
_TITLE = re.compile(r'(?:\s*(?=#|//|(?!#|//|.*"\s*:))\S.*\n){0,20}?\s*(?=\{|\[\s*[{\["\]])')
_A_CHAT_A_LINE = re.compile(r'\[\s*\{.*"role".*\] *\n\s*\[')
REPEATED = "repeated key"  # no plain name has a space
_ESCAPE = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F]..))")


def looks_like_json(head: str, may_have_title: bool = True) -> bool:
    return (title := _TITLE.match(head)) is not None and (may_have_title or not title[0].strip())


def read_records(path: Path, chunks: Iterable[str]) -> Iterator[tuple[int, Record]]:
    chunks = iter(chunks)
    head = next(chunks, "")
    start = title.end() if (title := _TITLE.match(head)) else 0
    first_line = head.count("\n", 0, start) + 1
    chunks = itertools.chain([head[start:]], chunks)
    if head.startswith(("[", "{\n"), start) and not _A_CHAT_A_LINE.match(head, start):
        values = _items(path, chunks, first_line, "item" if head[start] == "[" else "")
    else:
        values = _lines(path, chunks, first_line)
    for line, value in values:
        yield line, listed_record(path, line, value)


def listed_record(path: Path, line: int, value: object) -> Record:
    """A list of prompts may hold bare texts, or bare lists of messages."""
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return {"messages": value}
    return as_record(path, line, value)


def as_record(path: Path, line: int, value: object) -> Record:
    if not isinstance(value, dict):
        fix = "write one {...} per line, or one array of them."
        raise bad_line(path, line, f"{shown(value)} is not a JSON object.", fix)
    record = {plain_name(key): item for key, item in value.items()}
    if len(record) < len(value):
        # Only a key that is used has to be given once.
        record[REPEATED] = {plain_name(key) for key, item in value.items() if record[plain_name(key)] is not item}
    return record


def pick(path: Path, line: int, record: Record, *names: str) -> Any:
    """The value of the first of these keys that is there and not null."""
    for name in filter(record.__contains__, names):
        if name in record.get(REPEATED, ()):
            raise bad_line(path, line, f"the key {name} is given twice.", "keep one spelling of it.")
        if (value := record[name]) is not None:
            return value
    return None


def _lines(path: Path, chunks: Iterable[str], first_line: int) -> Iterator[tuple[int, object]]:
    """orjson would refuse the NaN that Python writes for a missing label, and round a 128-bit hash."""
    for line, text in enumerate(split(chunks, "\n"), first_line):
        text = text.strip(" \t,\ufeff")
        if text and not text.startswith(("```", "//", "#")):
            try:
                yield line, json.loads(_whole_characters(text).encode())
            except (ValueError, RecursionError) as error:
                raise _invalid(path, line, error) from None


def _items(path: Path, chunks: Iterable[str], line: int, prefix: str) -> Iterator[tuple[int, object]]:
    """ijson counts no lines, so it is fed the text from one object's start to the next."""
    found = ijson.sendable_list()
    parser = ijson.items_coro(found, prefix, multiple_values=True, allow_comments=True)
    start = line
    try:
        for count, text in enumerate(split(chunks, r'\{(?=\s*(?:"|\Z))')):
            if count == 1 or found:
                start = line
                found.clear()
            piece = _whole_characters(text).partition("\n```")[0]
            parser.send((("{" if count else " ") + piece).encode())
            yield from ((start, value) for value in found)
            line += text.count("\n")
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        raise _invalid(path, start, error) from None


def _whole_characters(text: str) -> str:
    """Scraped text has emoji that were cut in half, which cannot be sent."""
    return _ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], text) if "\\u" in text else text


def _invalid(path: Path, line: int, error: Exception) -> Exception:
    if isinstance(error, UnicodeEncodeError):
        return bad_line(path, line, "this record is not UTF-8 text.", "save the file as UTF-8.")
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
    reason = reason.partition("\n")[0].removesuffix(" at").rstrip(".")
    fix = "correct or remove it. If it is the last one, the file may have been cut short."
    return bad_line(path, line, f"this record is not valid JSON: {reason}.", fix)
