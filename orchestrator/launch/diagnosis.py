"""The lines of a log that say why its process failed."""

import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from engines.adapter import Symptom

TAIL_BYTES = 512 * 1024
MAX_LINES = 6
MAX_LINE_CHARS = 400
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ERROR = re.compile(r"\b(\w*(Error|Exception)|error|fatal|Fatal \w+ error): .*")


def tail(log: Path, size: int = TAIL_BYTES) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - size))
            text = file.read().decode(errors="replace")
    except OSError:
        return []
    return [line.rstrip() for line in _COLOUR.sub("", text).splitlines() if line.strip()]


def count_in_log(log: Path, patterns: Mapping[str, str]) -> dict[str, float]:
    counts = dict.fromkeys(patterns, 0.0)
    if patterns:
        with log.open(errors="replace") as lines:
            for line, (name, pattern) in ((line, item) for line in lines for item in patterns.items()):
                if match := re.search(pattern, line):
                    counts[name] += float(match[1]) if match.groups() else 1
    return counts


def find_symptom(lines: list[str], symptoms: Sequence[Symptom]) -> tuple[str, Symptom] | None:
    """The symptoms are in order of how much they tell."""
    found = ((line, symptom) for symptom in symptoms for line in reversed(lines) if re.search(symptom.pattern, line))
    return next(found, None)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as the kernel does when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


def diagnose(headline: str, log: Path, symptoms: Sequence[Symptom]) -> str:
    """An engine's last line is often generic, with the cause far above it, so errors are looked for before the tail."""
    lines, fix = tail(log), None
    if known := find_symptom(lines, symptoms):
        telling, fix = [known[0]], known[1].fix
    else:
        errors = dict.fromkeys(match[0] for line in lines if (match := _ERROR.search(line)))
        telling = list(dict.fromkeys([*list(errors)[-MAX_LINES:], *lines[-(1 if errors else MAX_LINES) :]]))
    quoted = [f"  | {line[:MAX_LINE_CHARS]}" for line in telling]
    return "\n".join([headline, *quoted, *([f"  Fix: {fix}"] if fix else []), f"  Log: {log}"])
