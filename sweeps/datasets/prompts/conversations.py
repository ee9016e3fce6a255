"""One record of the user's own prompts: a text, a conversation, or a whole request with its history and tools."""

import itertools
import re
from dataclasses import replace
from typing import Any

from sweeps.datasets.json_records import Record
from sweeps.datasets.prompts.messages import CHAT_FIELDS, OUTPUT_KEYS, ROLES, Source, flattened
from sweeps.datasets.spelling import as_written, plain_name
from sweeps.datasets.text import shown
from sweeps.datasets.types import Conversation, Message, Turn

_BODIES = ("body", "payload", "request", "params")
_MESSAGES = ("messages", "conversations", "conversation", "chatmessages", "contents", "dialogue", "chosen")
_PROMPTS = ("prompt", "text", "textinput", "instruction", "question", "query", "problem", "prompt0", "texts")
_LESS_CLEAR = ("inputs", "input", "content", "userinput", "userprompt", "context", "article")
TEXT_KEYS = frozenset((*_BODIES, *_MESSAGES, *_PROMPTS, *_LESS_CLEAR, "turns", "payloads"))
_REQUEST_FIELDS = (*CHAT_FIELDS, "response_format")
_SYSTEMS = ("system", "systemprompt", "systemmessage", "systeminstruction", "instructions", "prefix")
_HISTORIES = ("history", "chathistory")
_OWN_FIELDS = frozenset(
    (*TEXT_KEYS, *_SYSTEMS, *OUTPUT_KEYS, "model", "stream", "streamoptions", "n", "bestof", "generationconfig")
)
_GENERATING = ("/completions", "/responses", "/messages")
_SIZE = re.compile(
    r"(out|gen|completion|response|decode|max|min).*(tokens?|len|length)(count)?$|^(image|audio|video)|schema$|history$"
    r"|^(input|contexts?|docs|documents?|passages?|article|files?|attachments?|choices|options|examples|fewshot.*)$"
)


def holds_text(record: Record) -> bool:
    return not TEXT_KEYS.isdisjoint(record)


def read_conversation(source: Source, record: Record, turns: int, unsent: set[str]) -> Conversation:
    """turns is workload.turns. Keys that would change a request's size and are not sent are added to unsent."""
    body = _body(source, record)
    outer, record = record, source.record(body) if body else record
    source.refuse_media(outer)
    fields, used = _fields(source, record, body), {*OUTPUT_KEYS, "documents"}
    system = source.pick(record, *_SYSTEMS)
    system = source.text(system.get("parts") if isinstance(system, dict) else system)  # Gemini's
    messages = [({"role": "system", "content": system}, None)] * bool(system) + _messages(source, record, used)
    tokens = source.output_tokens(record) or (source.output_tokens(outer) if body else None)
    unsent.update(as_written(key) for key in record if key not in used and record[key] and _SIZE.search(key))
    unsent.update(key for key in ("n", "best_of") if record.get(plain_name(key)) not in (None, 1, "1"))

    roles = [message["role"] for message, _ in messages]
    asked = max((place for place, role in enumerate(roles, 1) if role in ("user", "tool")), default=0)
    # A log of requests ends where the answer is due. ShareGPT's conversations may too, but were only cut there.
    awaits_answer = asked == len(roles) and "conversations" not in record
    is_request = body or (turns == 1 and (awaits_answer or fields or used.intersection(_HISTORIES)))
    lacks_answers = used & {"turns", "prompt0"}  # each of its turns needs the server's answer to the last
    if is_request and not lacks_answers and roles[:asked] not in ([], ["user"], ["system", "user"]):
        sent = tuple(message for message, _ in messages[:asked])
        reply = flattened(tuple(message for message, _ in messages[asked:]), {})
        turn = Turn(flattened(sent, fields), tokens or messages[asked - 1][1], reply or None, sent, fields)
        return Conversation((turn,), line=source.line)
    conversation = _turn_by_turn(source, messages, fields)
    if not conversation.turns:
        # ShareGPT's dump is known to have empty conversations. Anywhere else one is a mistake.
        if "conversations" not in record and "role" not in used:
            raise source.refuse(
                "there is no user message with any text." if used & set(_MESSAGES) else "the prompt is empty."
            )
        return conversation
    *earlier, last = conversation.turns
    return replace(conversation, turns=(*earlier, replace(last, output_tokens=tokens))) if tokens else conversation


def _body(source: Source, record: Record) -> dict[str, Any] | None:
    if (route := str(record.get("url"))).startswith("/v1/") and not route.endswith(_GENERATING):
        raise source.refuse(f"it is a request to {shown(route)}, which generates no text.")
    bodies = (each[0] if isinstance(each, list) and len(each) == 1 else each for each in map(record.get, _BODIES))
    return next((body for body in bodies if isinstance(body, dict)), None)


def _fields(source: Source, record: Record, body: dict[str, Any] | None) -> dict[str, Any]:
    """All of a request's body but what pdrun sets; of another record, what is known to belong to a request."""
    if body:
        fields = {key: value for key, value in body.items() if plain_name(key) not in _OWN_FIELDS}
    else:
        fields = {key: value for key in _REQUEST_FIELDS if (value := record.get(key.replace("_", "")))}
        if isinstance(extra := record.get("extra"), dict):
            fields |= {key: value for key, value in extra.items() if plain_name(key) not in _OWN_FIELDS}
    for key in {"tools", "functions"} & fields.keys():
        fields[key] = source.structure(fields[key], key)
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = list(map(_as_openais_tool, tools))
    fields = source.structure(fields, "request's fields") if fields else {}
    return {key: value for key, value in fields.items() if value != []}


def _as_openais_tool(tool: object) -> object:
    """Fine-tuning sets, Anthropic and the Responses API list the bare functions."""
    if not (isinstance(tool, dict) and "name" in tool):
        return tool
    function = {"parameters" if key == "input_schema" else key: each for key, each in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _messages(source: Source, record: Record, used: set[str]) -> list[tuple[Message, int | None]]:
    def take(*keys: str) -> Any:
        key = next((key for key in keys if key in record and source.pick(record, key) is not None), None)
        used.add(key or "")
        return record[key] if key else None

    def said(role: str, text: object) -> tuple[Message, None]:
        return {"role": role, "content": source.text(text)}, None

    def is_chat(value: object) -> bool:
        return isinstance(value, list) and any(isinstance(each, dict) and "role" in each for each in value)

    chats = (key for key in _MESSAGES if key != "chosen" or is_chat(record.get(key)))
    if (entries := take(*chats)) is not None:
        return source.messages(entries)
    if record.get("prompt0") is not None:  # guidellm's columns, one for each turn
        texts = itertools.takewhile(bool, (take(f"prompt{turn}") for turn in itertools.count()))
        counts = (source.output_tokens({"out": record.get(f"outputtokenscount{turn}")}) for turn in itertools.count())
        return [(said("user", text)[0], tokens) for text, tokens in zip(texts, counts, strict=False)]
    if isinstance(record.get("turns"), list):  # MT-Bench
        return [said("user", text) for text in take("turns")]
    if (prompt := take(*_PROMPTS, *_LESS_CLEAR)) is None:
        if not record.keys().isdisjoint(_PROMPTS):
            raise source.refuse("the prompt is empty.")
        fix = (
            "give one of prompt, text, question, instruction, messages or conversations; "
            "or set workload.prompts_column."
        )
        raise source.refuse("there is no prompt.", fix)
    if is_chat(prompt):
        return source.messages(prompt)
    if "texts" in used and isinstance(prompt, list):
        prompt = "\n".join(map(source.text, prompt))
    if ROLES.get(plain_name(str(record.get("role"))), "user") != "user":  # a table with a row for each message
        return [said("assistant", take("role"))]
    history = take(*(key for key in _HISTORIES if record.get(key) and isinstance(record[key], list))) or []
    rounds = source.messages([_as_round(entry) for entry in history])
    if used & {"prompt", "text"}:
        return [*rounds, said("user", prompt)]
    # Alpaca and its kin: a task, what it is about, and the recorded answer.
    about = [take(key) for key in ("input", "context") if key not in used and isinstance(record.get(key), str)]
    reply = next((record[key] for key in ("output", "response", "completion") if isinstance(record.get(key), str)), "")
    task = "\n\n".join(filter(None, [source.text(prompt), *about]))
    return [*rounds, said("user", task), *[said("assistant", reply)] * bool(reply)]


def _as_round(entry: object) -> object:
    return dict(zip(("user", "assistant"), entry, strict=False)) if isinstance(entry, list) else entry


def _turn_by_turn(source: Source, messages: list[tuple[Message, int | None]], fields: dict[str, Any]) -> Conversation:
    """A tool's result starts a request, as a user's message does."""
    system, turns = None, list[Turn]()
    for message, tokens in messages:
        role, text = message["role"], flattened((message,), {})
        if role == "system":
            system = _joined(system, text)
        elif role != "assistant":
            turns += [Turn(text, tokens, fields=fields)] if text.strip() else []
        elif turns:  # ShareGPT cuts long conversations into parts, so some open with the answer to a lost question
            turns[-1] = replace(turns[-1], reply=_joined(turns[-1].reply, text))
    return Conversation(tuple(turns), system, source.line)


def _joined(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
