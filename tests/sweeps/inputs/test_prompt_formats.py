"""Prompts as people have them. What would change a request's size is sent, or named."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engines.problems import BadInput
from sweeps.client.target import Dialect
from sweeps.traffic.sessions import draw_sessions
from tests.rigs.load.inputs import material_of, read_conversations, write_lines
from tests.sweeps.inputs.test_sessions import CHAT, sent

TOOLS = [{"type": "function", "function": {"name": "find_order", "parameters": {"type": "object", "minimum": 0.5}}}]
CALL = [{"id": "1", "type": "function", "function": {"name": "find_order", "arguments": "{}"}}]
HISTORY = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "", "tool_calls": CALL},
    {"role": "tool", "content": "The parcel came late.", "tool_call_id": "1"},
]


def texts(path, **keys):
    return [[turn.text for turn in each.turns] for each in read_conversations(path, **keys)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffName a river, please.\r\n\r\nName a lake.\r\n"),
        ("p.csv", 'Prompts of week 46\nid;Prompt\n1;"Name a river, please."\n2;Name a lake.\n'),
        ("p.csv", 'question\n"Name a river, please."\nName a lake.\n'),
        ("p.json", '["Name a river, please.", "Name a lake."]'),
        ("p.json", '{"prompts": ["Name a river, please.", "Name a lake."]}'),
        ("p.json", '{"data": [{"payload": [{"prompt": "Name a river, please."}]}, {"article": "Name a lake."}]}'),
        ("p.csv", 'role,text\nprompter,"Name a river, please."\nassistant,Rhine.\nuser,Name a lake.\n'),
        (
            "p.txt",
            '[{"role": "user", "content": "Name a river, please."}, {"role": "assistant", "content": "Rhine."}]\n'
            '[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a lake."}]\n',
        ),
        ("p.jsonl", '{"turns": ["Name a river, please.", "A second"]}\n{"conversation": [{"input": "Name a lake."}]}'),
        ("p.txt", '{"prompt": "Name a river, please."}\n{"prompt": "Name a lake."}\n'),
        ("p.jsonl", '{"question": "Name a river, please.", "answer": "B"}\n{"texts": ["Name a lake."]}\n'),
        (
            "p.jsonl",
            '{"turns": ["Name a river, please."]}\n{"conversation": [{"human": "Name a lake.", "assistant": "No."}]}',
        ),
        (
            "p.jsonl",
            '{"messages": [{"role": "user", "content": [{"type": "text", "value": "Name a river, please."}]}]}\n'
            '{"prompt": [{"role": "user", "content": "Name a lake."}]}\n',
        ),
    ],
)
def test_prompts_read_the_same_in_every_format(name, content):
    Path(name).write_text(content)
    assert [turns[:1] for turns in texts(name)] == [["Name a river, please."], ["Name a lake."]]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.csv", 'prompt\n"Mend this:\n{\n""a"": 1}"\nName a lake.\n', ['Mend this:\n{\n"a": 1}', "Name a lake."]),
        ("p.CSV", 'id,prompt\n1,"Sort:\n[""b"", ""a""]"\n', ['Sort:\n["b", "a"]']),
        ("p.txt", 'Name a lake.\n{"a": 1} is what?\n', ["Name a lake.", '{"a": 1} is what?']),
    ],
)
def test_json_inside_a_prompt_is_text(name, content, prompts):
    Path(name).write_text(content)
    assert texts(name) == [[prompt] for prompt in prompts]


def test_an_empty_cell_is_an_empty_prompt():
    Path("p.csv").write_text("id,prompt\n1,Hi.\n2,\n")
    with pytest.raises(BadInput, match="line 3: the prompt is empty"):
        texts("p.csv")


def test_parquet_as_the_hub_serves_it():
    chat = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello there."}]
    pq.write_table(pa.Table.from_pylist([{"prompt_id": "1", "messages": chat, "zeile": "Hallo."}]), "train.parquet")
    assert texts("train.parquet") == [["Hi."]]
    assert texts("train.parquet", prompts_column="Zeile") == [["Hallo."]]


def test_alpacas_task_comes_with_its_input_and_its_answer_gives_the_length():
    Path("a.json").write_text(
        json.dumps([{"instruction": "In French.", "input": "Good day.", "output": "Bonjour."}], indent=1)
    )
    material = material_of(prompts="a.json")
    [turn] = material.conversations[0].turns
    assert (turn.text, material.output_tokens(turn)) == ("In French.\n\nGood day.", 2)


@pytest.mark.parametrize("key", ["output_tokens_count", "max_new_tokens", "expected_output_len", "completion_tokens"])
def test_every_tools_name_for_the_output_length_counts(key):
    assert read_conversations(write_lines("p.jsonl", [{"prompt": "a", key: 6}]))[0].turns[0].output_tokens == 6


USER = {"role": "user", "content": "Hi."}
GEMINI = {"contents": [{"role": "user", "parts": [{"text": "Hi."}]}], "systemInstruction": {"parts": [{"text": "Be."}]}}


@pytest.mark.parametrize(
    "record",
    [
        {"url": "/v1/responses", "body": {"instructions": "Be.", "input": "Hi.", "max_output_tokens": 9}},
        {"params": {"system": "Be.", "messages": [USER], "max_tokens": 9}},
        {"request": GEMINI | {"generationConfig": {"maxOutputTokens": 9}}},
        {"system_prompt": "Be.", "text": "Hi.", "sampling_params": {"max_new_tokens": 9}},
    ],
)
def test_other_apis_requests_become_openais(record):
    [(_, body)] = sent(material_of(prompts=write_lines("p.jsonl", [record]), api="chat"), CHAT)
    assert (body["messages"][0]["content"][-4:], body["messages"][1:], body["max_tokens"]) == ("\nBe.", [USER], 9)
    assert not body.keys() & {"instructions", "contents", "systemInstruction", "generationConfig"}


def test_anthropics_tools_and_their_results_are_sent():
    result = {"role": "user", "content": [{"type": "tool_result", "content": "It came late."}]}
    record = {"messages": [USER, result], "tools": [{"name": "find", "input_schema": {"type": "object"}}]}
    [(_, body)] = sent(material_of(prompts=write_lines("p.jsonl", [record]), api="chat"), CHAT)
    assert body["tools"] == [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
    assert "It came late." in body["messages"][1]["content"]


@pytest.mark.parametrize("history", [[["Hi.", "Yes?"]], [USER, {"role": "assistant", "content": "Yes?"}]])
@pytest.mark.parametrize("key", ["prompt", "instruction"])
def test_a_prompt_is_sent_after_its_history(key, history):
    assert texts(write_lines("p.jsonl", [{key: "Go on.", "history": history}])) == [["Hi.\nYes?\nGo on."]]


@pytest.mark.parametrize(("wrap", "turns"), [(lambda body: {"custom_id": "1", "body": body}, 3), (dict, 1)])
def test_a_whole_request_is_sent_whole(wrap, turns):
    Path("p.json").write_text(
        json.dumps([wrap({"model": "theirs", "max_tokens": 12, "tools": TOOLS, "messages": HISTORY})])
    )
    material = material_of(prompts="p.json", api="chat", turns=turns)
    [(_, body)] = sent(material, CHAT)
    assert (body["tools"], body["messages"][1:], body["max_tokens"], body["model"]) == (TOOLS, HISTORY[1:], 12, "m")
    assert (body["messages"][0]["content"].partition("\n")[2], material.warnings) == ("Hello.", [])
    assert draw_sessions(material, 0).session(0, 0)[0].input_tokens > len(json.dumps(TOOLS)) / 4


def test_without_the_chat_api_tools_go_as_text_and_a_warning_says_so():
    material = material_of(prompts=write_lines("p.jsonl", [{"tools": json.dumps(TOOLS), "messages": HISTORY}]))
    [(_, body)] = sent(material, Dialect("completions", False, ()))
    assert ("find_order" in body["prompt"], "tools" in body) == (True, False)
    assert "workload.api=chat" in material.warnings[0]


def test_what_is_not_sent_is_named():
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant") * 3]
    records = [{"prompt": "a", "context": "b", "n": 4, "target_output_length": 9, "label": 1}, {"messages": chat}]
    records.append({"question": "a", "choices": ["b"], "min_tokens": 3})
    keys, turns = material_of(prompts=write_lines("p.jsonl", records)).warnings
    assert keys.endswith("choices, context, min_tokens, n, target_output_length.")
    assert turns.startswith("2 later turns") and turns.endswith("workload.turns=3.")


@pytest.mark.parametrize(
    "record",
    [
        {"text": "a", "image": "a.png"},
        {"body": {"prompt": "a", "audios": ["a"]}},
        {"prompt": "a", "image_files": ["a.png"]},
        {"prompt": "a", "multi_modal_data": {"video": "a"}},
        {"url": "/v1/embeddings", "body": {"input": "a"}},
    ],
)
def test_what_is_not_text_is_refused(record):
    with pytest.raises(BadInput, match=r"sends only text|generates no text"):
        read_conversations(write_lines("p.jsonl", [record]))


def test_a_table_that_is_not_utf8_is_refused_with_its_line():
    Path("p.csv").write_bytes("prompt\nTea.\nCafé.\n".encode("cp1252"))
    with pytest.raises(BadInput, match="line 3: this record is not UTF-8"):
        read_conversations("p.csv")
