"""A request for several sequences, as one request each, and their replies as one.

A KV hand-off carries one sequence. Given more, vLLM's decode answers them all from the first one's blocks.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import orjson

from engines.http.messages import Buffer, HttpError, Request, Response, encode

MAX_SEQUENCES = 1024
MAX_BYTES = 256 * 2**20
"""Of all the parts, each of which repeats the request's other fields."""
DONE = b"[DONE]"
Json = dict[str, Any]


def size(fields: Json) -> tuple[int, int]:
    """How many prompts it has, and how many samples it wants of each."""
    prompt, samples = fields.get("prompt"), fields.get("n")
    if samples is not None and (not isinstance(samples, int) or samples < 1):
        raise HttpError(400, "n must be a whole number, and at least 1.")
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return len(fields["prompt"]) if several else 1, samples or 1


async def answer(
    request: Request, fields: Json, response: Response, hand_off: Callable[[Request, Buffer], Awaitable[None]]
) -> None:
    """The first part that fails is the answer, and ends the others."""
    prompts, samples = size(fields)
    if prompts * samples > MAX_SEQUENCES:
        raise HttpError(400, f"It asks for {prompts * samples:,} sequences. Send at most {MAX_SEQUENCES:,} at a time.")
    if fields.get("use_beam_search") and samples > 1:
        raise HttpError(400, "A KV hand-off carries one sequence, so beam search needs n=1.")
    merged, parts, total = _Merged(response, samples, bool(fields.get("stream"))), [], 0
    for index in range(prompts * samples):
        own = {"n": 1} | ({"prompt": fields["prompt"][index // samples]} if prompts > 1 else {})
        if isinstance(fields.get("seed"), int):  # as vLLM seeds a request's samples
            own["seed"] = fields["seed"] + index % samples
        headers = request.headers | {"x-request-id": f"{request.headers['x-request-id']}-{index}"}
        parts.append(replace(request, headers=headers, body=encode(fields | own)))
        if (total := total + len(parts[-1].body)) > MAX_BYTES:
            raise HttpError(413, f"As single sequences it is over {MAX_BYTES >> 20} MiB. Send fewer at a time.")

    async def run(index: int, part: Request) -> None:
        await hand_off(part, reply := _Part(merged, index))
        reply.end()

    tasks = [asyncio.create_task(run(index, part)) for index, part in enumerate(parts)]
    try:
        await asyncio.gather(*tasks)
    finally:
        while tasks:  # emptied, since a failed task refers back to this frame
            tasks.pop().cancel()
    merged.end()


class _Merged:
    def __init__(self, response: Response, samples: int, streamed: bool) -> None:
        self._response, self._samples, self.streamed = response, samples, streamed
        self._envelope: Json = {}
        self._choices: dict[int, Json] = {}
        self._usages: dict[int, Json] = {}

    def add(self, index: int, data: bytes) -> None:
        """A part's whole reply, or one event of its stream."""
        try:
            reply = orjson.loads(data)
            if error := reply.get("error"):
                raise HttpError(502, f"Sequence {index} failed: {error}")
            self._envelope = self._envelope or reply
            choices = [choice | {"index": index} for choice in reply["choices"]]
            if (usage := reply.get("usage")) and not (self.streamed and choices):  # else it is a running count
                self._usages[index] = {key: int(usage[key]) for key in ("prompt_tokens", "completion_tokens")}
        except (ValueError, AttributeError, LookupError, TypeError):
            raise HttpError(502, f"The reply for sequence {index} is not a completion.") from None
        if choices and self.streamed:
            self._event(encode(reply | {"id": self._envelope.get("id"), "choices": choices}))
        elif choices:
            self._choices[index] = choices[0]

    def end(self) -> None:
        read = sum(usage["prompt_tokens"] for index, usage in self._usages.items() if index % self._samples == 0)
        written = sum(usage["completion_tokens"] for usage in self._usages.values())
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        whole = self._envelope | {"choices": [choice for _, choice in sorted(self._choices.items())], "usage": usage}
        if not self.streamed:
            self._response.send_json(whole)
            return
        if self._usages:
            self._event(encode(whole))
        self._event(DONE)
        self._response.end()

    def _event(self, data: bytes) -> None:
        if not self._response.started:
            self._response.start(200, "text/event-stream")
        self._response.write(b"data: %b\n\n" % data)


class _Part(Buffer):
    """Passes a stream's events on as they come."""

    def __init__(self, merged: _Merged, index: int) -> None:
        super().__init__()
        self._merged, self._index = merged, index

    def write(self, data: bytes) -> None:
        self.body += data
        if self._merged.streamed and self.status == 200:
            *lines, self.body = self.body.split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (event := line[5:].strip()) != DONE:
                    self._merged.add(self._index, event)

    def end(self) -> None:
        if self.status != 200:
            raise HttpError(self.status, f"Sequence {self._index} failed: {self.body.decode(errors='replace')}")
        if not self._merged.streamed:
            self._merged.add(self._index, self.body)
