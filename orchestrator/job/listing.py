"""A plan as text for a dry run. What processes share is written once."""

import difflib
import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from engines.process import Process

MAX_LISTED = 64
"""Of one role."""
_NOT_WORKERS = ("router", "service")


def table(processes: Sequence[Process], kv_tokens: Mapping[str, str]) -> list[str]:
    """The heading comes first. kv_tokens is by role."""
    rows = [("process", "node", "GPUs", "ports", "KV tokens (estimated)")]
    for _, group in itertools.groupby(processes, lambda process: process.role):
        for p in itertools.islice(group, MAX_LISTED):
            gpus, tokens = ",".join(map(str, p.gpus)) or "-", "-" if p.node_rank else kv_tokens.get(p.role, "-")
            rows.append((p.name, p.node, gpus, _ranges(p.ports), tokens))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    more = len(processes) + 1 - len(rows)
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + [f"and {more:,} more, in plan.json"] * bool(more)


def commands(processes: Sequence[Process]) -> Iterator[str]:
    """The first of each role in full, and of the others what differs from it."""
    workers = [process for process in processes if process.role not in _NOT_WORKERS]
    shared = dict(workers[0].env) if len(workers) > 1 else {}
    for worker in workers:
        shared = {name: value for name, value in shared.items() if worker.env.get(name) == value}
    if shared:
        where = ", where ... stands" * ("..." in _words(workers[0], shared))
        yield f"\n# every worker's variables{where}\n{' '.join(_assignments(shared))}"
    for _, group in itertools.groupby(processes, lambda process: process.role):
        in_full: list[tuple[Process, list[str]]] = []
        for process in itertools.islice(group, MAX_LISTED):
            words = _words(process, {} if process.role in _NOT_WORKERS else shared)
            options = ((_differences(theirs, words), other) for other, theirs in in_full)
            change, like = min(options, key=lambda option: len(option[0]), default=("", None))
            if like and len(change) < len(" ".join(words)) / 2:
                yield f"# {process.name}: as {like.name}, but {change}"
                yield from _files(process, like.files)
            else:
                in_full.append((process, words))
                yield f"\n# {process.name}\n{' '.join(words)}"
                yield from _files(process, {})


def additions(processes: Sequence[Process]) -> list[str]:
    """A line for each reason."""
    reasons: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for process in processes:
        for name, why in process.added.items():
            reasons[why][process.role][name] = None
    lines = []
    for why, by_role in reasons.items():
        roles: dict[str, list[str]] = defaultdict(list)
        for role, names in by_role.items():
            roles[" ".join(names)].append(role)
        what = "; ".join(f"{names} ({', '.join(own)})" for names, own in roles.items())
        lines.append(f"  {what}: {why.rstrip('.')}.")
    return lines


def _words(process: Process, known: Mapping[str, str]) -> list[str]:
    """Quoted for a shell. A wrapper that sets the variables itself has them in its argv."""
    own = {
        name: value
        for name, value in process.env.items()
        if name not in known and f"{name}={value}" not in process.argv
    }
    shared = {f"{name}={value}" for name, value in known.items()}
    words = ("..." if word in shared else shlex.quote(word) for word in process.argv)
    once = (word for word, run in itertools.groupby(words) for _ in ([word] if word == "..." else run))
    return [*_assignments(own), *once]


def _assignments(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in env.items()]


def _differences(first: list[str], other: list[str]) -> str:
    changes = []
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, first, other, False).get_opcodes():
        if change == "delete":
            changes.append(f"without {' '.join(first[start:end])}")
        elif change != "equal":
            flag = other[new_start - 1] if new_start else ""
            is_value = flag.startswith("-") and "=" not in flag and not other[new_start].startswith("-")
            changes.append(" ".join(other[new_start - is_value : new_end]))
    return " ".join(changes) or "for its node"


def _files(process: Process, known: Mapping[str, str]) -> Iterator[str]:
    for name, text in process.files.items():
        if known.get(name) != text:
            yield f"# {process.name}'s file {name}\n{text.rstrip()}"


def _ranges(ports: tuple[int, ...]) -> str:
    runs = ([port for _, port in run] for _, run in itertools.groupby(enumerate(ports), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs) or "-"
