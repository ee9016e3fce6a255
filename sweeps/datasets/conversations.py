"""The user's own prompts: plain ones, OpenAI's `messages` and ShareGPT's `conversations`."""

import logging
from dataclasses import replace
from pathlib import Path

from sweeps.datasets.json_records import Record, as_record, pick, read_records
from sweeps.datasets.spelling import json_number, plain_name
from sweeps.datasets.text import MIB, bad_file, bad_line, read_chunks, shown
from sweeps.datasets.types import Conversation, Turn

MAX_BYTES = 2048 * MIB
MAX_CONVERSATIONS = 5_000_000
MAX_OUTPUT_TOKENS = 20_000_000

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    # A tool's result starts a request, as a user's message does.
    **dict.fromkeys(("user", "human", "tool", "function", "observation"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "functioncall"), "assistant"),
}
_MEND = "correct or remove the record."

log = logging.getLogger(__name__)


def read_conversations(path: Path) -> list[Conversation]:
    conversations: list[Conversation] = []
    empty: list[int] = []
    for line, record in read_records(path, read_chunks(path, MAX_BYTES)):
        if len(conversations) + len(empty) == MAX_CONVERSATIONS:
            cause = f"the file holds more than the limit of {MAX_CONVERSATIONS:,} records."
            raise bad_line(path, line, cause, "use a part of it.")
        conversation = _conversation(path, line, record)
        if conversation.turns:
            conversations.append(conversation)
        else:
            empty.append(line)
    if not conversations:
        raise bad_file(path, "it holds no prompts.", 'write one {"prompt": "..."} per line.')
    if empty:
        log.warning("%s: left out %d conversations with no user message, first on line %d.", path, len(empty), empty[0])
    return conversations


def _conversation(path: Path, line: int, record: Record) -> Conversation:
    if isinstance(body := record.get("body"), dict):  # OpenAI's batch format
        record = as_record(path, line, body)
    system = [_text(path, line, pick(path, line, record, "system", "systemprompt"))]
    if (messages := pick(path, line, record, "messages", "conversations", "conversation")) is not None:
        turns = _turns(path, line, messages, system)
        # ShareGPT's dump is known to have empty conversations. Anywhere else one is a mistake.
        if not turns and "conversations" not in record:
            raise bad_line(path, line, "there is no user message with any text.", _MEND)
    elif (prompt := pick(path, line, record, "prompt", "text")) is not None:
        turns = [Turn(_text(path, line, prompt))]
        if not turns[0].text.strip():
            raise bad_line(path, line, "the prompt is empty.", _MEND)
    else:
        raise bad_line(path, line, "there is no prompt.", "give one of prompt, text, messages or conversations.")
    if (tokens := _output_tokens(path, line, record)) and turns:
        turns[-1] = replace(turns[-1], output_tokens=tokens)
    return Conversation(tuple(turns), _joined(*system), line)


def _turns(path: Path, line: int, messages: object, system: list[str]) -> list[Turn]:
    """Adds the system messages to `system`."""
    if not isinstance(messages, list):
        raise bad_line(path, line, f"the messages are {shown(messages)}, which is not a list.", _MEND)
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        message = as_record(path, line, message)
        name = pick(path, line, message, "role", "from")
        role = _ROLES.get(plain_name(name)) if isinstance(name, str) else None
        if role is None:
            cause = f"message {number} has " + ("no role." if name is None else f"the unknown role {shown(name)}.")
            raise bad_line(path, line, cause, "use system, user (or human) and assistant (or gpt).")
        content = pick(path, line, message, "content", "value", "text")
        if content is None and role != "assistant":  # an assistant may only call a tool
            raise bad_line(path, line, f"message {number} has no content.", _MEND)
        text = _text(path, line, content)
        if role == "system":
            system.append(text)
        elif role == "user":
            if text.strip():
                turns.append(Turn(text, _output_tokens(path, line, message)))
        elif turns:  # ShareGPT cuts long conversations into parts, so some open with the answer to a lost question
            turns[-1] = Turn(turns[-1].text, turns[-1].output_tokens, _joined(turns[-1].reply, text))
    return turns


def _text(path: Path, line: int, content: object) -> str:
    if content is None:
        return ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [as_record(path, line, part).get("text") for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise bad_line(path, line, "a message has a part that is not text.", "remove images, audio and files.")
        content = "\n".join(map(str, parts))
    if not isinstance(content, str):
        raise bad_line(path, line, f"{shown(content)} is not text.", _MEND)
    return content


def _output_tokens(path: Path, line: int, record: Record) -> int | None:
    value = pick(path, line, record, "outputtokens", "outputlength", "maxtokens", "maxcompletiontokens")
    if value is None:
        return None
    number = json_number(value, whole=True)
    if number is None or not 1 <= number <= MAX_OUTPUT_TOKENS:
        cause = f"the output length is {shown(value)}, which is not a whole number between 1 and {MAX_OUTPUT_TOKENS:,}."
        raise bad_line(path, line, cause, _MEND)
    return int(number)


def _joined(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
