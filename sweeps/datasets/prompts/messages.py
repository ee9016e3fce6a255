"""Chat messages in the spellings of OpenAI, ShareGPT and the fine-tuning sets."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.datasets.json_records import Record, as_record, pick
from sweeps.datasets.names import OUTPUT_NAMES
from sweeps.datasets.spelling import as_written, json_number, plain_name
from sweeps.datasets.text import bad_line, shown
from sweeps.datasets.types import Message
from sweeps.settings import MAX_TOKENS

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "functioncall"), "assistant"),
}
OUTPUT_KEYS = tuple(map(plain_name, OUTPUT_NAMES))
CHAT_FIELDS = ("tools", "functions", "tool_choice", "documents", "chat_template_kwargs")
"""Those of a request that only the chat API has."""
MEND = "correct or remove the record."
_MEDIA = {
    f"{kind}{ending}"
    for kind in ("image", "img", "picture", "photo", "audio", "video")
    for ending in ("", "s", "url", "urls", "path", "paths", "file", "files", "data", "base64", "b64", "bytes", "uuids")
} | {"multimodaldata", "mmdata"}
_SPEAKERS = ROLES | {"input": "user", "output": "assistant"}
"""The keys of a round that is one object."""
_TOOL_PARTS = ("tool_use", "tool_result", "thinking")
_SETTINGS = ("samplingparams", "parameters", "generationconfig", "options", "extrabody")
_KEPT = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning_content")


@dataclass(frozen=True)
class Source:
    """Where a record stands, for its errors."""

    path: Path
    line: int

    def refuse(self, cause: str, fix: str = MEND) -> Exception:
        return bad_line(self.path, self.line, cause, fix)

    def record(self, value: object) -> Record:
        record = as_record(self.path, self.line, value)
        self.refuse_media(record)
        return record

    def refuse_media(self, record: Record) -> None:
        if key := next((key for key in record if key in _MEDIA and record[key]), None):
            raise self.refuse(
                f"it has {as_written(key)}, and pdrun sends only text.", "remove images, audio and video."
            )

    def pick(self, record: Record, *names: str) -> Any:
        return pick(self.path, self.line, record, *names)

    def text(self, content: object) -> str:
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "\n".join(map(self._part, content))
        if not isinstance(content, str | None):
            raise self.refuse(f"{shown(content)} is not text.")
        try:
            return (content or "").encode().decode()
        except UnicodeError:
            raise self.refuse("this record is not UTF-8 text.", "save the file as UTF-8.") from None

    def _part(self, part: dict[str, Any]) -> str:
        """Anthropic's tool calls and results go as the JSON that a chat template would make of them."""
        if (kind := str(part.get("type") or "text")) in _TOOL_PARTS:
            return json.dumps(self.structure(part, "parts"), ensure_ascii=False)
        text = self.pick(as_record(self.path, self.line, part), "text", "value", "content")
        if not (isinstance(text, str) and kind.endswith("text")):
            raise self.refuse("a message has a part that is not text.", "remove images, audio and files.")
        return text

    def structure(self, value: object, what: str) -> Any:
        """A table's cell holds a list as JSON. ijson's decimals and Parquet's nulls cannot be sent as they are."""
        try:
            text = value if isinstance(value, str) else json.dumps(value, default=float)
            return json.loads(
                text, object_hook=lambda entries: {key: each for key, each in entries.items() if each is not None}
            )
        except (ValueError, TypeError, RecursionError):
            raise self.refuse(f"the {what} are {shown(value)}, which is not JSON.") from None

    def output_tokens(self, record: Record) -> int | None:
        if (value := self.pick(record, *OUTPUT_KEYS)) is None:
            settings = next((record[key] for key in _SETTINGS if isinstance(record.get(key), dict)), None)
            return self.output_tokens(self.record(settings)) if settings else None
        number = json_number(value, whole=True)
        if number is None or not 1 <= number <= MAX_TOKENS:
            raise self.refuse(
                f"the output length is {shown(value)}, which is not a whole number between 1 and {MAX_TOKENS:,}."
            )
        return int(number)

    def messages(self, entries: object) -> list[tuple[Message, int | None]]:
        """As OpenAI's API takes them, each with the output length that it asks for."""
        entries = (
            self.structure(entries, "messages") if isinstance(entries, str) and entries.startswith("[") else entries
        )
        if not isinstance(entries, list):
            raise self.refuse(f"the messages are {shown(entries)}, which is not a list.")
        messages: list[tuple[Message, int | None]] = []
        for number, entry in enumerate(entries, 1):
            record = self.record(entry)
            name = self.pick(record, "role", "from", "speaker")
            if name is None and (
                pair := [(_SPEAKERS[key], text) for key, text in record.items() if key in _SPEAKERS and text]
            ):
                messages += [({"role": role, "content": self.text(text)}, None) for role, text in pair]
                continue
            if (role := ROLES.get(plain_name(name)) if isinstance(name, str) else None) is None:
                cause = f"message {number} has " + ("no role." if name is None else f"the unknown role {shown(name)}.")
                raise self.refuse(cause, "use system, user (or human) and assistant (or gpt).")
            content = self.pick(record, "content", "value", "text", "parts")
            if content is None and role != "assistant":  # an assistant may only call a tool
                raise self.refuse(f"message {number} has no content.")
            kept = {key: record[plain_name(key)] for key in _KEPT if record.get(plain_name(key))}
            message = {"role": role, "content": self.text(content)} | (
                self.structure(kept, "tool calls") if kept else {}
            )
            messages.append((message, self.output_tokens(record) if role != "assistant" else None))
        return messages


def flattened(messages: tuple[Message, ...], fields: dict[str, Any]) -> str:
    """All that a chat template would put into the prompt."""
    parts = [fields.get("tools"), fields.get("functions"), fields.get("documents")]
    parts += [part for message in messages for part in (message["content"], message.get("tool_calls"))]
    return "\n".join(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts if part)
