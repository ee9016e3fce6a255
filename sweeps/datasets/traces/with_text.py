"""A trace whose rows hold their prompts."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np

from sweeps.datasets.prompts.conversations import TEXT_KEYS
from sweeps.datasets.prompts.dialogues import Dialogues, is_dialogue, unsent_notes, whole_request
from sweeps.datasets.prompts.messages import Source
from sweeps.datasets.records import Records
from sweeps.datasets.table import Table
from sweeps.datasets.traces.cells import read_cells
from sweeps.datasets.traces.sessions import by_session, by_time, has_sessions
from sweeps.datasets.traces.times import Times
from sweeps.datasets.types import Conversation, Link, Trace
from sweeps.settings import BYTES_PER_TOKEN, Workload


def read_text_trace(path: Path, records: Records, table: Table | None, workload: Workload) -> Trace:
    rows, unsent = list(itertools.islice(records, workload.trace_limit)), set[str]()
    if is_dialogue(rows[0][1]):
        dialogues = Dialogues(path, unsent)
        for line, record in rows:
            if not is_dialogue(record):
                raise Source(path, line).refuse("it has no turns, and the records above it have.")
            dialogues.add(line, record)
        parts, rows = dialogues.conversations(), list(dialogues.first_turns())
        workload = replace(workload, trace_time_unit=workload.trace_time_unit or "ms", trace_sessions=False)
    else:
        parts = [
            Conversation((whole_request(Source(path, line), record, unsent),), line=line, links=(Link(),))
            for line, record in rows
        ]
    timing = ((line, {key: record[key] for key in record.keys() - TEXT_KEYS} | {"in": 1}) for line, record in rows)
    cells = read_cells(path, timing, table, replace(workload, trace_limit=None))
    times = Times(cells, workload)
    order = (by_session if has_sessions(cells, times, workload.trace_sessions) else by_time)(
        cells, times, np.arange(len(rows))
    )
    conversations = [parts[row] for row in order.rows]
    if order.links and order.starts:
        # A list of messages brings its own history, and a text adds to the conversation.
        whole = [
            workload.trace_history == "whole" or bool({"messages", "payload", "body"} & rows[row][1].keys())
            for row in order.rows
        ]
        sessions = []
        for first, end in itertools.pairwise(order.starts):
            links = [
                link if whole[row] or not link.after else link._replace(extends=link.after[0])
                for row, link in enumerate(order.links[first:end], first)
            ]
            turns = tuple(each.turns[0] for each in conversations[first:end])
            sessions.append(Conversation(turns, line=conversations[first].line, links=tuple(links)))
        conversations = sessions
    every = [(each, turn) for each in conversations for turn in each.turns]
    return Trace(
        order.arrival_s,
        np.array([max(1, len(turn.text.encode()) // BYTES_PER_TOKEN) for _, turn in every]),
        np.array([turn.output_tokens or workload.osl for _, turn in every]),
        np.array([each.line for each, _ in every]),
        timed=order.timed,
        conversations=conversations,
        notes=(*times.notes, *unsent_notes(unsent)),
    )
