"""The one place where a user's file becomes text. Config loading imports it, so it needs only the standard library."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from engines.problems import BadInput, Problem

MIB = 2**20
MAX_LINE = 16 * MIB
# Real traces and prompts pack 3 to 20 times. Small files are exempt, because padded test prompts pack far better.
MAX_PACKING, ANY_PACKING_BELOW = 200, 64 * MIB

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"\xfd7zXZ": "packed with xz",
    b"BZh9": "packed with bzip2",
    b"\x1f\x8b": "packed with gzip twice",
    b"version https://git-lfs": "a Git LFS pointer, without the data",
}


def bad_line(path: Path, line: int, cause: str, fix: str) -> BadInput:
    return BadInput(Problem(f"{path}, line {line}", cause, fix))


def bad_file(path: Path, cause: str, fix: str) -> BadInput:
    return BadInput(Problem(str(path), cause, fix))


def shown(value: object) -> str:
    """A value from the file, short and safe to print."""
    text = repr(value[:80] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def read_chunks(path: Path, max_bytes: int, *, legacy: bool = False, whole: bool = True) -> Iterator[str]:
    """The file's text in pieces, unpacked and decoded, with \\n line ends.

    legacy: read bytes that are not UTF-8 as Windows-1252. That is a guess, so not for text that is sent to a model.
    whole: the caller will read to the end, so a file that is too large can be refused unread.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder: codecs.IncrementalDecoder | None = None
    line = 1
    for block in _blocks(path, max_bytes, whole):
        if decoder is None:
            encoding = _encoding(path, block)
            errors = "pdrun-cp1252" if legacy and encoding == "utf-8-sig" else "strict"
            decoder = codecs.getincrementaldecoder(encoding)(errors)
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            line += newlines.decode(error.object[: error.start].decode(error.encoding, "replace"), True).count("\n")
            raise bad_line(path, line, f"this is not {error.encoding.upper()} text.", "save it as UTF-8.") from None
        line += text.count("\n")
        yield text


def split_lines(path: Path, chunks: Iterable[str]) -> Iterator[str]:
    """Lines with their ends."""
    rest, count = "", 0
    for chunk in chunks:
        lines = io.StringIO(chunk).readlines() or [""]
        lines[0] = rest + lines[0]
        if len(lines[0]) > MAX_LINE:
            cause = f"the line is longer than the limit of {MAX_LINE // MIB} MiB."
            raise bad_line(path, count + 1, cause, "check that this is the right file, with one request per line.")
        rest = "" if lines[-1].endswith("\n") else lines.pop()
        count += len(lines)
        yield from lines
    if rest:
        yield rest


def _blocks(path: Path, max_bytes: int, whole: bool) -> Iterator[bytes]:
    """Unpacked bytes. The last block is empty."""
    too_large = bad_file(path, f"it holds more than the limit of {max_bytes // MIB:,} MiB.", "use a part of it.")
    try:
        if path.exists() and not path.is_file():
            raise bad_file(path, "this is a folder, a pipe or a device.", "give the path of a file.")
        if whole and path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as raw:
            packed = raw.peek(2).startswith(b"\x1f\x8b")
            if packed and max_bytes > ANY_PACKING_BELOW:
                # Unpacking is much quicker than parsing, so look ahead for a bomb.
                ahead = gzip.GzipFile(fileobj=raw)
                _check_packing(path, ahead.seek(ANY_PACKING_BELOW + 1), raw.tell())
                raw.seek(0)
            with gzip.GzipFile(fileobj=raw) if packed else contextlib.nullcontext(raw) as stream:
                size = 0
                while block := stream.read(MIB):
                    size += len(block)
                    if size > max_bytes:
                        raise too_large
                    _check_packing(path, size, raw.tell())
                    yield block
        yield b""
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise bad_file(path, "the gzip data is damaged or cut short.", "download or pack it again.") from None
    except OSError as error:
        raise bad_file(path, f"cannot be read: {error.strerror}.", "check the path and its permissions.") from None


def _check_packing(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > max(ANY_PACKING_BELOW, MAX_PACKING * packed):
        cause = f"it unpacks to more than the limit of {MAX_PACKING} times its size."
        raise bad_file(path, cause, "if it is real data, unpack it with gunzip first.")


def _encoding(path: Path, head: bytes) -> str:
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise bad_file(path, f"this is {kind}.", "save its data as text, plain or packed with gzip.")
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    # Without a BOM, UTF-16 shows as a zero beside each ASCII letter.
    even, odd = head[0:256:2], head[1:256:2]
    if odd.count(0) > 2 * even.count(0) + len(odd) // 4:
        return "utf-16-le"
    if even.count(0) > 2 * odd.count(0) + len(even) // 4:
        return "utf-16-be"
    if head[:4096].count(0) > 4:
        raise bad_file(path, "this is not a text file.", "save its data as text, plain or packed with gzip.")
    return "utf-8-sig"


def _as_cp1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("pdrun-cp1252", _as_cp1252)
