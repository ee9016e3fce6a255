"""A workload with its file read, and what preflight needs to know of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sweeps.settings import Length, Workload

if TYPE_CHECKING:  # they bring numpy, which a dry run has no time for
    from sweeps.datasets.types import Conversation, Trace, Turn

TURN_TEMPLATE_TOKENS = 16
BYTES_PER_TOKEN = 4
LEAST_BYTES_PER_TOKEN = 2


@dataclass(frozen=True)
class Material:
    workload: Workload
    trace: "Trace | None" = None
    conversations: "list[Conversation] | None" = None

    @cached_property
    def longest_request(self) -> tuple[int, str]:
        """In tokens, and in words for an error. For the user's own text it is a generous guess."""
        workload = self.workload
        if self.trace:
            totals = self.trace.input_tokens + self.trace.output_tokens
            longest = int(totals.argmax())
            return int(totals[longest]), f"the request on line {self.trace.lines[longest]} of {workload.trace}"
        if self.conversations:
            return max(map(self._guess_tokens, self.conversations)), f"the longest conversation in {workload.prompts}"
        prompt, output = workload.input_length.high, workload.output_length.high
        per_turn = output + workload.later_turn_tokens + TURN_TEMPLATE_TOKENS
        prompt += (workload.turns - 1) * per_turn
        return prompt + output, f"a {'last turn' if workload.turns > 1 else 'request'} of {prompt:,} + {output:,}"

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
        return self.workload.turns > 1

    @property
    def description(self) -> str:
        workload = self.workload
        turns = f", {'up to ' if self.conversations else ''}{workload.turns} turns" if workload.turns > 1 else ""
        if self.trace:
            inputs, outputs = self.trace.input_tokens, self.trace.output_tokens
            means = f"{inputs.mean():,.0f} tokens in and {outputs.mean():,.0f} out on average"
            return f"{len(inputs):,} requests of {Path(workload.trace or '').name}, {means}"
        if self.conversations:
            return f"{len(self.conversations):,} prompts of {Path(workload.prompts or '').name}{turns}"
        inputs_text, outputs_text = map(self._length_text, (workload.input_length, workload.output_length))
        groups = f" in {workload.prefix_groups} groups" if workload.prefix_groups > 1 else ""
        shared = f" ({workload.isl_cached:,} shared{groups})" if workload.isl_cached else ""
        return f"{inputs_text} tokens in{shared}, {outputs_text} out{turns}"

    @property
    def warnings(self) -> list[str]:
        skipped = self.trace.skipped if self.trace else 0
        return (
            [f"{skipped:,} rows of the trace have no input or no output tokens, and are left out."] if skipped else []
        )

    def output_tokens(self, turn: "Turn") -> int:
        """What the file says; else about the length of its recorded reply; else osl."""
        recorded = turn.reply and -(-len(turn.reply.encode()) // BYTES_PER_TOKEN)
        tokens = turn.output_tokens or recorded or self.workload.osl
        return min(max(tokens, self.workload.osl_min or 1), self.workload.osl_max or tokens)

    def _length_text(self, length: Length) -> str:
        if length.low == length.high:
            return f"{length.mean:,}"
        if self.workload.distribution == "uniform":
            return f"{length.low:,} to {length.high:,}"
        return f"{length.mean:,} ± {length.stdev:,.0f}"

    def _guess_tokens(self, conversation: "Conversation") -> int:
        turns = conversation.turns[: self.workload.turns]
        text = (conversation.system or "") + "".join(turn.text for turn in turns)
        outputs = sum(self.output_tokens(turn) + TURN_TEMPLATE_TOKENS for turn in turns)
        return len(text.encode()) // LEAST_BYTES_PER_TOKEN + outputs


def load_material(workload: Workload) -> Material:
    if workload.trace:
        from sweeps.datasets.traces import read_trace

        trace = read_trace(Path(workload.trace), workload.trace_limit, workload.date_order)
        inputs = trace.input_tokens.clip(workload.isl_min or 1, workload.isl_max)
        outputs = trace.output_tokens.clip(workload.osl_min or 1, workload.osl_max)
        return Material(workload, trace=replace(trace, input_tokens=inputs, output_tokens=outputs))
    if workload.prompts:
        from sweeps.datasets.conversations import read_conversations

        return Material(workload, conversations=read_conversations(Path(workload.prompts)))
    return Material(workload)
