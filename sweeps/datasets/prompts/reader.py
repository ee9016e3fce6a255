"""A file of the user's own prompts, in any table or as plain text."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from sweeps.datasets import records
from sweeps.datasets.json_records import Record, looks_like_json, read_records
from sweeps.datasets.prompts.conversations import TEXT_KEYS, read_conversation
from sweeps.datasets.prompts.dialogues import Dialogues, is_dialogue, unsent_notes
from sweeps.datasets.prompts.messages import OUTPUT_KEYS, Source
from sweeps.datasets.spelling import plain_name
from sweeps.datasets.text import bad_file, bad_line, place, read_chunks, split
from sweeps.datasets.types import Conversation
from sweeps.settings import Workload

MAX_CONVERSATIONS = 5_000_000
_NAME_IT = "name its column prompt, or set workload.prompts_column. A file with a prompt on each line must end in .txt."


def read_prompts(path: Path, workload: Workload) -> tuple[list[Conversation], list[str]]:
    """The conversations, and notes on what is left out."""
    conversations: list[Conversation] = []
    empty: list[int] = []
    unsent: set[str] = set()
    column, dialogues = plain_name(workload.prompts_column or ""), Dialogues(path, unsent)
    for count, (line, record) in enumerate(_records(path, column)):
        if count == MAX_CONVERSATIONS:
            raise bad_line(
                path, line, f"the file holds more than the limit of {MAX_CONVERSATIONS:,} records.", "use a part of it."
            )
        if column:
            if column not in record:
                raise bad_line(
                    path, line, f"there is no {workload.prompts_column}.", "correct workload.prompts_column."
                )
            record = {key: value for key, value in record.items() if key not in TEXT_KEYS} | {"prompt": record[column]}
        if is_dialogue(record):
            dialogues.add(line, record)
        elif (conversation := read_conversation(Source(path, line), record, workload.turns, unsent)).turns:
            conversations.append(conversation)
        else:
            empty.append(line)
        unsent.update({"delay", "timestamp"} & record.keys() if "sessionid" in record else ())
    conversations += dialogues.conversations()
    if not conversations:
        raise bad_file(path, "it holds no prompts.", 'write one {"prompt": "..."} per line.')
    timing = unsent & {"delay", "timestamp"}
    notes = unsent_notes(unsent - timing)
    if timing:
        notes.append("The prompts' times and sessions are not used. To replay them, give the file as workload.trace.")
    if empty:
        notes.append(
            f"Records with no user message are left out: {len(empty):,}, the first at {place(path, empty[0])}."
        )
    if unused := sum(max(0, len(each.turns) - workload.turns) for each in conversations if not each.links):
        most = max(len(each.turns) for each in conversations)
        notes.append(
            f"{unused:,} later turns of the conversations are not sent. To send them all, set workload.turns={most}."
        )
    return conversations, notes


def _records(path: Path, column: str) -> records.Records:
    if re.search(r"\.(txt|text)(\.gz)?$", path.name, re.I):
        return _text_lines(path, column)

    def known(keys: list[str]) -> int:
        texts = sum(key == column if column else key in TEXT_KEYS for key in keys)
        return texts and texts + sum(key in OUTPUT_KEYS for key in keys)

    return records.open_records(path, known, _NAME_IT, legacy=False)


def _text_lines(path: Path, column: str) -> Iterator[tuple[int, Record]]:
    chunks = read_chunks(path, records.MAX_BYTES)
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    keys = map(plain_name, re.findall(r'"([\w -]+)"\s*:', head[:65536]))
    if looks_like_json(head) and not (TEXT_KEYS | {column}).isdisjoint(keys):  # else it is a prompt about JSON
        yield from read_records(path, chunks)
    else:
        yield from ((line, {"prompt": text}) for line, text in enumerate(split(chunks, "\n"), 1) if text.strip())
