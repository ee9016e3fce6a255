"""The objects of a JSON Lines file or of a JSON array, one at a time, each with its line."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from sweeps.datasets.spelling import plain_name
from sweeps.datasets.text import MIB, bad_line, shown

MAX_RECORD = 64 * MIB
MAX_TITLE_LINES = 20

Record = dict[str, Any]
"""Its keys are plain names."""

_START = re.compile(r"^[^\S\n]*(?:\{|\[\s*(?:[{\]]|\Z))", re.MULTILINE)
_GAP = re.compile(r"[\s,\ufeff]*")
_REMARK = re.compile(r"(?:```|//|#).*")
_REPEATED = "repeated key"  # no plain name has a space


def looks_like_json(head: str) -> bool:
    start = _START.search(head)
    return start is not None and head.count("\n", 0, start.start()) <= MAX_TITLE_LINES


def read_records(path: Path, chunks: Iterable[str]) -> Iterator[tuple[int, Record]]:
    reader = _Reader(path, iter(chunks))
    reader.skip_title()
    in_array = False
    while mark := reader.next_mark():
        if mark == ("]" if in_array else "["):
            in_array = not in_array
            reader.advance(reader.at + 1)
        elif mark == "{":
            yield reader.line, reader.record()
        else:
            raise reader.not_a_record()
    if in_array:
        raise bad_line(path, reader.line, "the file ends inside its array.", "it was cut short: fetch it again.")


def pick(path: Path, line: int, record: Record, *names: str) -> Any:
    """The value of the first of these keys that is there and not null."""
    for name in names:
        if name in record.get(_REPEATED, ()):
            raise bad_line(path, line, f"the key {name} is given twice.", "keep one.")
        if (value := record.get(name)) is not None:
            return value
    return None


def _as_record(pairs: list[tuple[str, Any]]) -> Record:
    record = {plain_name(key): value for key, value in pairs}
    if len(record) < len(pairs):
        # Only a key that is used has to be given once.
        record[_REPEATED] = {plain_name(key) for key, value in pairs if record[plain_name(key)] is not value}
    return record


class _Reader:
    """A window on the text. orjson cannot stop at the end of a value, so it would need a whole array in memory."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._decode = json.JSONDecoder(object_pairs_hook=_as_record).raw_decode
        self._text, self.at, self.line = "", 0, 1

    def advance(self, to: int) -> None:
        self.line += self._text.count("\n", self.at, to)
        self.at = to

    def skip_title(self) -> None:
        self._read_more()
        start = _START.search(self._text)
        if start and looks_like_json(self._text):
            # A quoted key above the first record is a damaged record, not a title.
            damaged = re.search(r'^(?![ \t]*(?:#|//)).*"\s*:', self._text[: start.start()], re.MULTILINE)
            self.advance((damaged or start).start())

    def next_mark(self) -> str:
        """The next character that counts, or nothing at the end."""
        while True:
            gap = _GAP.match(self._text, self.at)
            assert gap
            self.advance(gap.end())
            if self.at == len(self._text):
                if not self._read_more():
                    return ""
            elif self._text[self.at] not in "`/#":
                return self._text[self.at]
            elif self._text.find("\n", self.at) >= 0 or not self._read_more():
                if not (remark := _REMARK.match(self._text, self.at)):
                    return self._text[self.at]
                self.advance(remark.end())

    def record(self) -> Record:
        while True:
            try:
                record, end = self._decode(self._text, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and self._read_more():
                    continue
                line = self.line + self._text.count("\n", self.at, error.pos)
                where = "" if line == self.line else f" (noticed on line {line})"
                cause = f"this record is not valid JSON: {error.msg.removesuffix(' at')}{where}."
                raise bad_line(self._path, self.line, cause, "mend or remove it.") from None
            except (RecursionError, ValueError):
                cause = "this record is nested too deeply, or has a number of thousands of digits."
                raise bad_line(self._path, self.line, cause, "mend or remove it.") from None
            self.advance(end)
            return cast(Record, record)

    def not_a_record(self) -> Exception:
        found = shown(self._text[self.at : self.at + 80].partition("\n")[0])
        fix = "write one {...} per line, or one array of them."
        return bad_line(self._path, self.line, f"{found} is not a JSON object.", fix)

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long record is parsed only a few times."""
        left = len(self._text) - self.at
        if left > MAX_RECORD:
            cause = f"this record is longer than the limit of {MAX_RECORD // MIB} MiB."
            raise bad_line(self._path, self.line, cause, "write one record per request or conversation.")
        parts, added = [self._text[self.at :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > min(left, MAX_RECORD - left):
                break
        if added:
            self._text, self.at = "".join(parts), 0
        return added > 0
