"""The one place where a user's file becomes text. Config loading imports it, so its libraries wait for a file."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from engines.problems import BadInput, Problem

MIB = 2**20
LINES_PER_FILE = 2**32
_RECORDS = re.compile(r"\.(jsonl?|ndjson|parquet)(\.gz)?$", re.I)
_INSIDE_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)  # of UTF-8, or of UTF-16


def data_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder. Lines of the nth are numbered from n x LINES_PER_FILE."""
    if not os.path.isdir(path):  # noqa: PTH112  (Path would raise for a folder that may not be entered)
        return [path]
    return sorted(file for file in path.glob("[!.]*") if _RECORDS.search(file.name))


def place(path: Path, line: int) -> str:
    file = data_files(path)[line // LINES_PER_FILE]
    return f"{file}, {'row' if file.suffix.lower() == '.parquet' else 'line'} {line % LINES_PER_FILE}"


def bad_line(path: Path, line: int, cause: str, fix: str) -> BadInput:
    return BadInput(Problem(place(path, line), cause, fix))


def bad_file(path: Path, cause: str, fix: str) -> BadInput:
    return BadInput(Problem(str(path), cause, fix))


def shown(value: object) -> str:
    """A value from the file, short and safe to print."""
    text = repr(value[:80] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def read_chunks(path: Path, max_bytes: int, *, legacy: bool = False, whole: bool = True) -> Iterator[str]:
    """The file's text in pieces, unpacked and decoded, with \\n line ends.

    legacy: allow Windows-1252. That is a guess, so it is not for text that is sent to a model. Without it, bytes
    that are not UTF-8 become lone surrogates, which the JSON reader refuses with their line.
    whole: the caller will read to the end, so a file that is too large can be refused before it is parsed.
    """
    from xopen import xopen

    if not os.path.isfile(path):  # noqa: PTH113  (Path would raise for a folder that may not be entered)
        raise bad_file(path, "there is no file at this path.", "give the path of a file, not of a folder or a pipe.")
    too_large = bad_file(path, f"it holds more than the limit of {max_bytes // MIB:,} MiB.", "use a part of it.")
    try:
        # A descriptor has no name, so xopen goes by the content.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as stream:
            encoding = _encoding(path, stream.read(MIB), legacy)
            if whole and stream.seek(max_bytes) and stream.read(1):
                raise too_large
            stream.seek(0)
            text = io.TextIOWrapper(stream, encoding, "replace" if legacy else "surrogateescape")
            while chunk := text.read(MIB):
                if stream.tell() > max_bytes:
                    raise too_large
                yield chunk
    except BadInput:
        raise
    except PermissionError:
        raise bad_file(path, "you may not read this file.", "ask its owner for read permission.") from None
    except Exception as error:  # each unpacker has errors of its own
        raise bad_file(path, f"it is damaged or cut short ({error}).", "download or pack it again.") from None


def split(chunks: Iterable[str], separator: str) -> Iterator[str]:
    """Like re.split, for text that comes in pieces."""
    rest = ""
    for chunk in chunks:
        first, *parts = re.split(separator, chunk)
        rest += first
        for part in parts:
            yield rest
            rest = part
    yield rest


def _encoding(path: Path, head: bytes, legacy: bool) -> str:
    from charset_normalizer import from_bytes

    if len(head) == MIB:  # it must not end inside a character
        head = head[: next((end for end in range(MIB - 4, 0, -4) if not _INSIDE_CHARACTER.match(head, end)), MIB)]
    is_wide = head[:4096].count(0) > 3  # in UTF-16 and UTF-32 each ASCII letter comes with a zero
    narrow = ["utf_8", "cp1252"] if legacy else ["utf_8"]
    allowed = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"] if is_wide else narrow
    matches = from_bytes(head, cp_isolation=allowed, threshold=10, preemptive_behaviour=False)
    # Its own ranking is made for prose, and takes a short UTF-8 file with a € in it for Windows-1252.
    best = max(matches, key=lambda match: (match.bom, match.encoding == "utf_8", "\n" in str(match)), default=None)
    if is_wide and (best is None or "\0" in str(best)):
        fix = "if it is an Excel workbook, a zip archive or Arrow, save its data as CSV, JSON Lines or Parquet."
        raise bad_file(path, "this is not a text file.", fix)
    return "utf-8-sig" if best is None or best.encoding == "utf_8" else best.encoding
