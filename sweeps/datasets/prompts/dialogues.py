"""Sessions that a file lays out with their text: turns with delays, forks and spawns."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps.datasets.json_records import Record
from sweeps.datasets.prompts.conversations import read_conversation
from sweeps.datasets.prompts.messages import Source, flattened
from sweeps.datasets.spelling import json_number
from sweeps.datasets.text import shown
from sweeps.datasets.types import Conversation, Link, Turn
from sweeps.settings import MAX_SECONDS, MAX_SESSION_REQUESTS

MAX_DEPTH = 50


def is_dialogue(record: Record) -> bool:
    turns = record.get("turns") or record.get("payloads")
    return bool(record.get("orchestrator")) or (isinstance(turns, list) and isinstance(turns[0], dict))


def unsent_notes(keys: set[str]) -> list[str]:
    return [
        f"These keys of the prompts may change a request's size, and are not sent: {', '.join(sorted(keys))}."
    ] * bool(keys)


def whole_request(source: Source, record: Record, unsent: set[str]) -> Turn:
    """A record as one request, whatever history it holds."""
    conversation = read_conversation(source, record, 1, unsent)
    if len(conversation.turns) != 1:
        raise source.refuse("a turn must be one request, which ends with the user's or a tool's message.")
    turn = conversation.turns[0]
    if not conversation.system:
        return turn
    messages = ({"role": "system", "content": conversation.system}, {"role": "user", "content": turn.text})
    return replace(turn, text=flattened(messages, turn.fields), messages=messages)


class Dialogues:
    """Records that each hold a session's turns. A session that another forks or spawns runs as a part of that one."""

    def __init__(self, path: Path, unsent: set[str]) -> None:
        self._path, self._unsent = path, unsent
        self._sessions: dict[str, tuple[Source, Record]] = {}
        self._children: set[str] = set()

    def add(self, line: int, record: Record) -> None:
        source = Source(self._path, line)
        if record.get("orchestrator"):
            raise source.refuse(
                "a session with no turns of its own cannot be replayed.", "move its spawns into a turn."
            )
        name = str(record.get("sessionid") or f"line {line}")
        self._sessions[name if name not in self._sessions else f"{name} on line {line}"] = source, record
        for turn in self._turns(source, record):
            self._children.update(child for child, _, _ in _branches(source, turn, 0))
        self._children.update(map(str, _listed(source, record.get("presessionspawns"))))

    def conversations(self) -> list[Conversation]:
        found = []
        for name in self._sessions.keys() if len(self._children) >= len(self._sessions) else self._roots():
            steps: list[tuple[Turn, Link]] = []
            self._lay_out(self._sessions[name][0], name, Link(), steps, 0)
            turns, links = zip(*steps, strict=True)
            found.append(Conversation(turns, line=self._sessions[name][0].line, links=links))
        return found

    def first_turns(self) -> Iterator[tuple[int, Record]]:
        for name in self._roots():
            source, record = self._sessions[name]
            yield source.line, {"prompt": "", "timestamp": self._turns(source, record)[0].get("timestamp")}

    def _roots(self) -> list[str]:
        return [name for name in self._sessions if name not in self._children]

    def _turns(self, source: Source, record: Record) -> list[Record]:
        bodies = [{"body": body} for body in _listed(source, record.get("payloads"))]
        return bodies or [source.record(turn) for turn in _listed(source, record["turns"])]

    def _lay_out(self, parent: Source, name: str, link: Link, steps: list[tuple[Turn, Link]], depth: int) -> int:
        """Adds a session's turns and those of its children. Returns the step of its last turn."""
        if name not in self._sessions:
            raise parent.refuse(f"there is no session {shown(name)} to fork or spawn.")
        source, record = self._sessions[name]
        if depth > MAX_DEPTH or len(steps) > MAX_SESSION_REQUESTS:
            raise source.refuse(
                f"its forks and spawns go round in a circle, or come to over {MAX_SESSION_REQUESTS:,} requests."
            )
        for child in _listed(source, record.get("presessionspawns")):
            self._lay_out(source, str(child), Link(link.after), steps, depth + 1)
        is_whole = "payloads" in record or str(record.get("contextmode")).startswith("message_array")
        joins: dict[int, list[int]] = {}
        last_ms = None
        for number, turn in enumerate(self._turns(source, record)):
            at_ms, delay_ms = _milliseconds(source, turn, "timestamp"), _milliseconds(source, turn, "delay")
            if delay_ms is None:
                delay_ms = 0 if at_ms is None or last_ms is None else min(max(0, at_ms - last_ms), MAX_SECONDS * 1000)
            step, last_ms = len(steps), at_ms
            after = (*link.after, *joins.get(number, ()))
            steps.append(
                (
                    whole_request(source, turn, self._unsent),
                    Link(after, min(delay_ms / 1000, MAX_SECONDS), link.extends),
                )
            )
            for child, is_fork, join_at in _branches(source, turn, number):
                end = self._lay_out(source, child, Link((step,), 0.0, step if is_fork else None), steps, depth + 1)
                joins.setdefault(join_at, []).append(end)
            link = Link((step,), 0.0, None if is_whole else step)
        return step


def _listed(source: Source, value: object) -> list[Any]:
    if not isinstance(value, list | None):
        raise source.refuse(f"{shown(value)} is not a list.")
    return value or []


def _milliseconds(source: Source, turn: Record, key: str) -> float | None:
    if (value := source.pick(turn, key)) is None:
        return None
    if (number := json_number(value)) is None or number < 0:
        raise source.refuse(f"{key} is {shown(value)}, which is not a number of milliseconds.")
    return number


def _branches(source: Source, turn: Record, number: int) -> Iterator[tuple[str, bool, int]]:
    """Each child's name, whether it inherits the context, and the turn that waits for it."""
    for fork in _listed(source, turn.get("forks")):
        yield str(fork.get("child") if isinstance(fork, dict) else fork), True, -1
    for spawn in _listed(source, turn.get("spawns")):
        group = spawn if isinstance(spawn, dict) else {"children": [spawn]}
        join_at = int(json_number(group.get("join_at"), whole=True) or number + 1)
        yield from ((str(child), False, join_at) for child in _listed(source, group.get("children")))
