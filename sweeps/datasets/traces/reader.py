"""Request traces, read by the meaning of their columns, whoever published them."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sweeps.datasets.names import adds_to_a_request, find_columns
from sweeps.datasets.prompts.conversations import holds_text
from sweeps.datasets.records import open_records
from sweeps.datasets.spelling import as_written, plain_name
from sweeps.datasets.table import Table
from sweeps.datasets.text import bad_file, bad_line
from sweeps.datasets.traces.blocks import block_tokens
from sweeps.datasets.traces.cells import NESTED, Cells, flattened, read_cells
from sweeps.datasets.traces.columns import Column, read_numbers
from sweeps.datasets.traces.sessions import Order, by_session, by_time, has_sessions, holds_whole_prompts
from sweeps.datasets.traces.times import Times, coarse_step_s, spread
from sweeps.datasets.traces.with_text import read_text_trace
from sweeps.datasets.types import BLOCK_TOKENS, Trace
from sweeps.settings import MAX_TOKENS, Workload

MINTED_BLOCK_TOKENS = 64
_NAME_THEM = (
    "name the columns timestamp, input_length and output_length, "
    "or say which they are: workload.trace_columns.input=NAME."
)


def read_trace(path: Path, workload: Workload) -> Trace:
    chosen = workload.trace_columns
    source = open_records(
        path, lambda keys: len(find_columns(keys, chosen)), _NAME_THEM, legacy=True, whole=not workload.trace_limit
    )
    table = source if isinstance(source, Table) else None
    rows = flattened(path, source)
    if (first := next(rows, None)) is None:
        raise bad_file(path, "there are no rows of requests in it.", "export it again with its requests.")
    rows = itertools.chain([first], rows)
    if "input" in find_columns(first[1], chosen):
        trace = _from_lengths(path, read_cells(path, rows, table, workload), workload)
    elif holds_text(first[1]) and "input" not in chosen:
        trace = read_text_trace(path, rows, table, workload)
    else:
        cause = f"there is no column {chosen['input']}." if "input" in chosen else "no column gives a prompt's tokens."
        raise bad_line(path, table.line if table else first[0], cause, _NAME_THEM)
    if workload.trace_spread:
        return replace(trace, arrival_s=spread(trace.arrival_s))
    if step_s := coarse_step_s(trace.arrival_s):
        burst = len(trace.arrival_s) / len(np.unique(trace.arrival_s))
        note = f"The trace's times come in steps of {step_s:.3g} s, so its requests arrive about {burst:.0f} at once."
        note += " If they did not really arrive together, set workload.trace_spread=true."
        return replace(trace, notes=(*trace.notes, note))
    return trace


def _from_lengths(path: Path, cells: Cells, workload: Workload) -> Trace:
    for meaning, name in workload.trace_columns.items():
        if plain_name(name) not in cells.all_keys:
            raise bad_file(path, f"it has no column {name}.", f"correct workload.trace_columns.{meaning}.")
    columns, notes = cells.columns, list[str]()
    inputs = _tokens(columns["input"])
    outputs = _outputs(cells, workload, notes)
    kept = np.flatnonzero(inputs * outputs)
    if not len(kept):
        raise bad_file(path, "no row has both input and output tokens.", "check that this is the right file.")
    lines, hashed = columns["input"].cells.index.to_numpy(np.int64), np.array([bool(ids) for ids in cells.blocks.rows])
    size = (
        _block_tokens(path, cells, inputs, np.flatnonzero(hashed & (inputs * outputs > 0)), workload)
        if hashed.any()
        else None
    )

    times = Times(cells, workload, is_mooncake=size == BLOCK_TOKENS)
    order = (by_session if has_sessions(cells, times, workload.trace_sessions) else by_time)(cells, times, kept)
    rows = order.rows
    trace = Trace(
        *(order.arrival_s, inputs[rows], outputs[rows], lines[rows]),
        skipped=len(inputs) - len(kept),
        links=order.links,
        starts=order.starts,
        timed=order.timed,
        notes=(*times.notes, *notes, *_unused(cells, order, bool(size))),
    )
    if size and not order.links and (lacking := [row for row in kept if cells.blocks.rows[row] is None]):
        line = lines[lacking[0] if lacking[0] != kept[0] else hashed.argmax()]
        raise bad_line(path, line, "only some requests have hash_ids.", "give them in every row, or in none.")
    ids = [cells.blocks.rows[row] or [] for row in rows.tolist()] if size else None
    if size and ids:
        trace = replace(trace, block_ids=cells.blocks.filled(path, ids, trace.input_tokens, size), block_tokens=size)
    if not order.previous:
        return trace
    history = workload.trace_history or (
        "whole" if holds_whole_prompts(cells, order.previous, trace.input_tokens, ids) else "new"
    )
    if history == "new":
        return _with_history(trace, order.previous)
    return trace if size else _with_minted_blocks(path, trace, cells, order)


def _tokens(column: Column) -> NDArray[np.int64]:
    values = read_numbers(column, whole=True)
    column.refuse_any(
        (values < 0) | (values > MAX_TOKENS),
        f"which is not between 0 and {MAX_TOKENS:,}.",
        "correct or remove the row.",
    )
    return values.astype(np.int64)


def _tokens_or(column: Column, default: int) -> NDArray[np.int64]:
    return _tokens(replace(column, cells=column.cells.where(column.cells != "", str(default))))


def _outputs(cells: Cells, workload: Workload, notes: list[str]) -> NDArray[np.int64]:
    column, count = cells.columns.get("output"), len(cells.blocks.rows)
    if missing := count if column is None else int((column.cells == "").sum()):
        fix = " If a column gives it, set workload.trace_columns.output." if column is None else ""
        notes.append(f"{missing:,} rows of the trace have no output length, and take workload.osl={workload.osl}.{fix}")
    return np.full(count, workload.osl) if column is None else _tokens_or(column, workload.osl)


def _block_tokens(
    path: Path, cells: Cells, inputs: NDArray[np.int64], rows: NDArray[np.int64], workload: Workload
) -> int:
    if (declared := cells.columns.get("block_size")) and not workload.trace_block_tokens:
        sizes = _tokens_or(declared, 0)
        declared.refuse_any(
            (sizes != sizes.max()) & (sizes > 0), "and other rows have another.", "use files of one block size."
        )
        if sizes.any():
            return int(sizes.max())
    counts = np.array([len(cells.blocks.rows[row] or ()) for row in rows.tolist()], np.int64)
    lines = cells.columns["input"].cells.index.to_numpy(np.int64)
    return block_tokens(path, counts, inputs[rows], lines[rows], workload.trace_block_tokens)


def _unused(cells: Cells, order: Order, hashed: bool) -> list[str]:
    """What would change the load, and is not replayed."""
    notes, columns = [], cells.columns
    if "media" in columns and (count := int((~columns["media"].cells.isin(["", "0", "0.0", "[]"])).sum())):
        notes.append(
            f"The trace has images, audio or video ({columns['media'].cells.name}) in {count:,} of its requests. "
            "pdrun sends only text, of the same tokens."
        )
    if larger := sorted(map(as_written, filter(adds_to_a_request, cells.all_keys - set(cells.keys.values())))):
        notes.append(f"These columns may change a request's size, and are not replayed: {', '.join(larger)}.")
    if not order.timed and NESTED not in cells.all_keys:
        notes.append(
            "The trace has no arrival times, so it is run by concurrency. If a column gives them, "
            "set workload.trace_columns.time."
        )
    if (
        not order.links
        and "session" in columns
        and columns["session"].cells[columns["session"].cells != ""].duplicated().any()
    ):
        notes.append(
            "Each request of the trace is sent at its own time. "
            "To make a session's turns wait for each other, set workload.trace_sessions=true."
        )
    if "cached" in columns and not (order.links or hashed):
        notes.append(
            f"The trace's {columns['cached'].cells.name} is not replayed: only sessions or hash_ids say which "
            "prompts share tokens."
        )
    return notes


def _with_history(trace: Trace, previous: list[int | None]) -> Trace:
    """Each turn's prompt opens with the last one and its reply."""
    assert trace.links and trace.starts
    inputs, links = trace.input_tokens.copy(), list(trace.links)
    for first, end in itertools.pairwise(trace.starts):
        for row in range(first, end):
            if (earlier := previous[row]) is not None:
                inputs[row] += inputs[earlier] + trace.output_tokens[earlier]
                after = tuple(sorted({*links[row].after, earlier - first}))
                links[row] = links[row]._replace(after=after, extends=earlier - first)
    note = (
        "A later turn's length is read as what it adds to its conversation. If it is the whole prompt, "
        "set workload.trace_history=whole."
    )
    return replace(trace, input_tokens=inputs, links=links, notes=(*trace.notes, note))


def _with_minted_blocks(path: Path, trace: Trace, cells: Cells, order: Order) -> Trace:
    """A prompt that has grown opens with the last one, or with as much of it as the file says was cached."""
    inputs = trace.input_tokens.tolist()
    cached = _tokens_or(cells.columns["cached"], MAX_TOKENS)[order.rows].tolist() if "cached" in cells.columns else None
    kept = []
    for row, earlier in enumerate(order.previous or ()):
        before = 0 if earlier is None else inputs[earlier]
        kept.append((earlier, min(cached[row], before, inputs[row] - 1) if cached else before * (inputs[row] > before)))
    ids = cells.blocks.minted(path, kept, trace.input_tokens, MINTED_BLOCK_TOKENS)
    note = (
        "A later turn's length is read as its whole prompt, which opens with the last one's. "
        "If it is only what the turn adds, set workload.trace_history=new."
    )
    return replace(trace, block_ids=ids, block_tokens=MINTED_BLOCK_TOKENS, notes=(*trace.notes, note))
