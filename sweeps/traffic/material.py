"""A workload with its file read, and what preflight needs to know of it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from engines.plurals import counted
from engines.problems import BadInput, Problem
from sweeps.datasets.text import data_files, place
from sweeps.settings import BYTES_PER_TOKEN as BYTES_PER_TOKEN
from sweeps.settings import Length, Load, Workload

if TYPE_CHECKING:  # they bring numpy, which a dry run has no time for
    from sweeps.datasets.types import Conversation, Trace, Turn

TURN_TEMPLATE_TOKENS = 16
LONG_PAUSES_S = 300
LEAST_BYTES_PER_TOKEN = 2


@dataclass(frozen=True)
class Material:
    workload: Workload
    trace: "Trace | None" = None
    conversations: "list[Conversation] | None" = None
    notes: tuple[str, ...] = ()

    @cached_property
    def longest_request(self) -> tuple[int, str]:
        """In tokens, and in words for an error. For the user's own text it is a generous guess."""
        workload = self.workload
        if self.conversations:
            return max(map(self._guess_tokens, self.conversations)), f"the longest conversation in {self._file}"
        if self.trace:
            totals = self.trace.input_tokens + self.trace.output_tokens
            longest = int(totals.argmax())
            return int(totals[longest]), f"the request at {place(self._file, self.trace.lines[longest])}"
        prompt, output = workload.input_length.high, workload.output_length.high
        per_turn = output + workload.later_turn_tokens + TURN_TEMPLATE_TOKENS
        prompt += (workload.turns - 1) * per_turn
        return prompt + output, f"a {'last turn' if workload.turns > 1 else 'request'} of {prompt:,} + {output:,}"

    @property
    def longest_prompt(self) -> int:
        if self.trace:
            return int(self.trace.input_tokens.max())
        return self.longest_request[0] - (0 if self.conversations else self.workload.output_length.high)

    @cached_property
    def first_use(self) -> dict[int, int]:
        """The row of the trace in which each block first appears."""
        rows: dict[int, int] = {}
        for row, blocks in enumerate((self.trace and self.trace.block_ids) or ()):
            for block in blocks:
                rows.setdefault(block, row)
        return rows

    @property
    def trace_rate(self) -> float | None:
        """The trace's mean requests a second at its own pace, if its requests came at different times."""
        if not self.trace or not (span_s := float(self.trace.arrival_s[-1])):
            return None
        return (len(self.trace.arrival_s) - 1) / span_s * len(self.trace.input_tokens) / len(self.trace.arrival_s)

    @property
    def reuses_replies(self) -> bool:
        """Whether a later request holds the server's reply to an earlier one."""
        links = (self.trace and self.trace.links) or ()
        return self.workload.turns > 1 or any(link.extends is not None for link in links)

    @property
    def has_pauses(self) -> bool:
        """Whether a user of a closed loop may have no request in flight, or several."""
        workload, laid_out = self.workload, any(len(each.links) > 1 for each in self.conversations or ())
        return (
            laid_out
            or bool(self.trace and self.trace.links)
            or bool(workload.turns > 1 and (workload.think_s or workload.subrequests))
        )

    @cached_property
    def hashes(self) -> dict[str, str]:
        """Of each input file, by the key that names it."""
        return {f"workload.{key}": file_hash(self._file) for key in ("trace", "prompts") if getattr(self.workload, key)}

    @property
    def description(self) -> str:
        workload = self.workload
        turns = f", {'up to ' if self.conversations else ''}{workload.turns} turns" if workload.turns > 1 else ""
        if self.trace:
            return self._trace_text(self.trace)
        if self.conversations:
            return f"{counted(len(self.conversations), 'prompt')} of {self._file.name}{turns}"
        inputs_text, outputs_text = map(self._length_text, (workload.input_length, workload.output_length))
        groups = f" in {workload.prefix_groups} groups" if workload.prefix_groups > 1 else ""
        shared = f" ({workload.isl_cached:,} shared{groups})" if workload.isl_cached else ""
        if workload.subrequests:
            turns += f" with {workload.subrequests} parallel subrequests after every {workload.subrequests_every}"
        return f"{inputs_text} tokens in{shared}, {outputs_text} out{turns}"

    @property
    def warnings(self) -> list[str]:
        warnings, workload = list(self.notes), self.workload
        if self.trace and self.trace.skipped:
            warnings.append(
                f"{self.trace.skipped:,} rows of the trace have no input or no output tokens, and are left out."
            )
        turns = (turn for each in self.conversations or () for turn in each.turns)
        if workload.api != "chat" and any(turn.messages or turn.fields.get("tools") for turn in turns):
            warnings.append(
                "The requests' messages and tools are sent as plain text. To send them as they are, "
                "set workload.api=chat."
            )
        pauses_s = (link.pause_s for link in (self.trace and self.trace.links) or ())
        if workload.max_think_s is None and (longest_s := max(pauses_s, default=0)) > LONG_PAUSES_S:
            warnings.append(
                f"A session pauses for {_duration(longest_s)}. To bound a point's time, "
                "set load.duration_s or workload.max_think_s."
            )
        return warnings

    def load_for(self, load: Load) -> Load:
        """A trace with no arrival times has no pace of its own, so it is run by concurrency."""
        if not (self.trace and not self.trace.timed and load.speed):
            return load
        if load.speed != [1.0]:
            cause = f"{self._file} does not say when its sessions began, so it has no pace to multiply."
            raise BadInput(Problem("load.speed", cause, "give load.concurrency or load.rate."))
        return replace(load, speed=[], max_concurrency=None)

    def turns_of(self, conversation: "Conversation") -> Sequence["Turn"]:
        return conversation.turns if conversation.links else conversation.turns[: self.workload.turns]

    def output_tokens(self, turn: "Turn") -> int:
        """What the file says; else about the length of its recorded reply; else osl."""
        recorded = turn.reply and -(-len(turn.reply.encode()) // BYTES_PER_TOKEN)
        tokens = turn.output_tokens or recorded or self.workload.osl
        return min(max(tokens, self.workload.osl_min or 1), self.workload.osl_max or tokens)

    @property
    def _file(self) -> Path:
        return Path(self.workload.trace or self.workload.prompts or "")

    def _trace_text(self, trace: "Trace") -> str:
        inputs, outputs, rate = trace.input_tokens, trace.output_tokens, self.trace_rate
        sessions = f" in {counted(len(trace.arrival_s), 'session')}" if len(trace.arrival_s) < len(inputs) else ""
        pace = (
            (
                f" over {_duration(trace.arrival_s[-1])} "
                f"({rate:,.{0 if rate >= 100 else 2 if rate >= 0.1 else 4}f} requests/s)"
            )
            if rate
            else ""
        )
        means = (
            f"{'about ' * bool(self.conversations)}{inputs.mean():,.0f} tokens in and {outputs.mean():,.0f} out "
            "on average"
        )
        blocks = f", with prefixes shared in blocks of {trace.block_tokens} tokens" if trace.block_ids else ""
        return f"{counted(len(inputs), 'request')} of {self._file.name}{sessions}{pace}, {means}{blocks}"

    def _length_text(self, length: Length) -> str:
        if length.low == length.high:
            return f"{length.mean:,}"
        if self.workload.length_distribution == "uniform":
            return f"{length.low:,} to {length.high:,}"
        return f"{length.mean:,} ± {length.stdev:,.0f}"

    def _guess_tokens(self, conversation: "Conversation") -> int:
        turns = self.turns_of(conversation)
        text = (conversation.system or "") + "".join(turn.text for turn in turns)
        outputs = sum(self.output_tokens(turn) + TURN_TEMPLATE_TOKENS for turn in turns)
        return len(text.encode()) // LEAST_BYTES_PER_TOKEN + outputs


def _duration(seconds: float) -> str:
    size, unit = next(
        (each for each in ((86400, "days"), (3600, "h"), (60, "min")) if seconds >= 2 * each[0]), (1, "s")
    )
    return f"{seconds / size:.3g} {unit}"


def file_hash(path: Path) -> str:
    """Of a folder, it is that of its data files in a row."""
    digest = hashlib.sha256()
    for file in data_files(path):
        with file.open("rb") as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def load_material(workload: Workload) -> Material:
    if workload.trace:
        from sweeps.datasets.traces.reader import read_trace
        from sweeps.traffic.clipping import clipped

        trace = clipped(read_trace(Path(workload.trace), workload), workload)
        return Material(workload, trace, trace.conversations, trace.notes)
    if workload.prompts:
        from sweeps.datasets.prompts.reader import read_prompts

        conversations, notes = read_prompts(Path(workload.prompts), workload)
        return Material(workload, conversations=conversations, notes=tuple(notes))
    return Material(workload)
