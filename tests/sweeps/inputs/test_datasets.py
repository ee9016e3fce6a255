import gzip
import json
from pathlib import Path

import pytest

from engines.problems import BadInput
from sweeps.datasets import json_records, records, text
from sweeps.datasets.traces import cells
from sweeps.datasets.types import Conversation, Turn
from tests.rigs.load.inputs import material_of, read_conversations, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:59.5000000,1200,10\n2023-11-17 00:00:00.7500000,30,2\n"
BURST_HEADER = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
BURSTGPT = BURST_HEADER + "5,GPT-4,1200,10,1210,API log\n6.25,ChatGPT,30,2,32,Conversation log\n"
MOONCAKE = (
    '{"timestamp": 500, "input_length": 1200, "output_length": 10, "hash_ids": [7, 9, 40]}\n'
    '{"timestamp": 1750, "input_length": 30, "output_length": 2, "hash_ids": [7]}\n'
)
REQUESTS = [(0, 1200, 10), (1.25, 30, 2)]
PROMPTS = '{"prompt": "Café\u2028ok", "output_tokens": 7}\n{"text": "Two"}\n'

SAVED = {
    "plain": str.encode,
    "bom": lambda content: content.encode("utf-8-sig"),
    "utf-16": lambda content: content.encode("utf-16"),
    "utf-16 without a bom": lambda content: content.encode("utf-16-be"),
    "utf-32": lambda content: content.encode("utf-32"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "blank rows": lambda content: content.replace("\n", "\n \n\n").encode(),
    "title": lambda content: f"Traffic, week 46\n\n{content}".encode(),
    "fence": lambda content: f"```text\n{content}```".encode(),
    "gzip": lambda content: gzip.compress(content.encode("utf-16")),
}


def saved(content):
    path = Path("data")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def requests(content, **options):
    trace = read_trace(saved(content), **options)
    return list(zip(trace.arrival_s, trace.input_tokens, trace.output_tokens, strict=True))


def refusal(read, content, **options):
    with pytest.raises(BadInput) as caught:
        read(saved(content), **options)
    [problem] = caught.value.problems
    return str(problem)


def dated(first, second):
    return f'{HEADER}"{first}",1200,10\n"{second}",30,2\n'


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_read_the_same_however_they_were_saved(save):
    for content in (AZURE, BURSTGPT, MOONCAKE):
        assert requests(save(content)) == REQUESTS
    turns = [conversation.turns for conversation in read_conversations(saved(save(PROMPTS)))]
    assert turns == [(Turn("Café\u2028ok", 7),), (Turn("Two"),)]


@pytest.mark.parametrize(
    "content",
    [
        AZURE.replace(",", ";").replace(".", ",") + ";;\n",
        BURSTGPT.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        BURSTGPT.replace(",", "\t").replace("1200", "1\u00a0200"),
        BURSTGPT.replace("1200", '"1,200"').replace("30", "3e1").replace(",2,", ", 2.0 ,"),
        BURSTGPT.replace("API", "Café").encode("cp1252"),
        BURSTGPT.replace("API", "API\0").replace("30", "\uff13\uff10"),
        BURSTGPT.upper().replace("\n", ",\n"),
        AZURE.replace("ContextTokens", "context_tokens"),
        "Response tokens,Session ID,Timestamp,Request tokens\n2,,6.25,30\n10,a,5,1200\n",
        MOONCAKE.upper().replace("1200", '"1200"').replace("30", "30.0"),
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=2),
        dated("16/11/2023 23:59:59.5", "17/11/2023 00:00:00.75"),
        dated("11/16/2023 11:59:59.5 PM", "11/17/2023 12:00:00.75 am"),
        dated("01.02.2023 23:59:59,5", "02.02.2023 0:00:00,75"),
        dated("01/02/2023 10:00:00", "01/02/2023 10:00:01.25"),
        dated("Thu, 16 Nov 2023 23:59:59.5 GMT", "November 17th, 2023 01:00:00.75 +01:00"),
        dated("2023-11-16T23:59:59.5Z", "2023-11-16T19:00:00.75-05:00"),
        dated("2023/11/01 23:59:59.5", "2023/11/02 00:00:00.75"),
        dated("11/16/23 23:59:59.5", "11/17/23 00:00:00.75"),
        dated("11/16/2023 11:59:59.5 p.m.", "11/17/2023 12:00:00.75 a.m."),
        dated("31 May 2023 23:59:59.5", "1 Jun 2023 00:00:00.75"),
        dated("2023-11-16 23:59:59.5 UTC", "2023-11-17 01:00:00.75 GMT+01:00"),
        BURSTGPT.replace(",", "|").replace("1200", "1 200"),
        MOONCAKE.replace("[7]", f'[{2**127}], "score": NaN, "id": 1, "_id": 2'),
        dated("1700000000500", "1700000001750"),
    ],
)
def test_a_trace_reads_the_same_however_it_is_spelled(content):
    assert requests(content) == REQUESTS


def test_the_order_of_day_and_month_is_not_guessed():
    content = dated("01/02/2023 10:00", "02/02/2023 10:00")
    assert "workload.date_order" in refusal(read_trace, content)
    assert requests(content, date_order="dmy")[1][0] == 86400
    assert requests(content, date_order="mdy")[1][0] == 31 * 86400
    assert "does not fit" in refusal(read_trace, content.replace("01/", "13/"), date_order="mdy")


def test_failed_rows_are_counted_and_the_rest_sorted_with_their_lines():
    content = BURST_HEADER + '9,"a\nb",1,1,2,x\n1,m,5,0,5,x\n\n4,m,2,2,4,x\n7,m,0,0,0,x\n8,m,3,3,6,x\n'
    trace = read_trace(saved(content))
    assert (list(trace.arrival_s), list(trace.lines), trace.skipped) == ([0, 4, 5], [6, 8, 2], 2)
    trace = read_trace(saved(content), trace_limit=2)
    assert (list(trace.lines), trace.skipped) == ([6, 2], 1)


def test_a_limit_leaves_the_rest_unread():
    for content in (AZURE, MOONCAKE):
        assert requests(content + "cut sho", trace_limit=2) == REQUESTS


def test_block_ids_are_dense_and_follow_their_requests():
    assert read_trace(saved(MOONCAKE)).block_ids == [[0, 1, 2], [0]]
    assert read_trace(saved(MOONCAKE.replace("500", "9000"))).block_ids == [[0], [0, 1, 2]]
    assert read_trace(saved(MOONCAKE.replace("hash_ids", "other"))).block_ids is None


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (AZURE.replace(",30,", ",n/a,"), "line 3: ContextTokens is 'n/a'"),
        (AZURE.replace(",30,", ",,"), "line 3: ContextTokens is empty"),
        (AZURE.replace(",30,", ",-3,"), "line 3: ContextTokens is '-3'"),
        (AZURE.replace(",30,", ",3.5,"), "line 3: ContextTokens is '3.5'"),
        (AZURE.replace("11-17", "11-31"), "line 3: TIMESTAMP"),
        (AZURE.replace(".7500000", "Z"), "line 3: TIMESTAMP is '2023-11-17 00:00:00Z', but only some"),
        (AZURE + "Total,1230,12\n", "line 4: TIMESTAMP is 'Total'"),
        (AZURE + "2023-11-17 00:00:01,5", "line 4: the row has 2 cells"),
        (AZURE + '"2023', "line 4: not valid CSV"),
        (AZURE.replace("ContextTokens", "x"), "line 1: no column gives a prompt's tokens"),
        ("2023-11-16 10:00:00,1,1\n" + AZURE, "line 1: this row of data is above the header"),
        (dated("45246.76", "45246.77"), "line 2: TIMESTAMP is '45246.76', which may count"),
        (BURSTGPT.replace("6.25", "6,25"), "line 3: the row has 7 cells"),
        (BURSTGPT.replace(",", ";").replace("6.25", "6,250"), "line 3: Timestamp is '6,250', which may be 6250 or"),
        (MOONCAKE.replace("[7]", "[7, 8]"), "line 2: 30 input tokens need 1 hash_ids"),
        (MOONCAKE.replace(', "hash_ids": [7]', ""), "line 2: only some requests"),
        (MOONCAKE.replace("1750", "NaN"), "line 2: timestamp is 'nan'"),
        (MOONCAKE.replace("1750", '1, "Timestamp": 2'), "line 2: the key timestamp is given twice"),
        (MOONCAKE[1:], "line 1"),
        (MOONCAKE[:-9], "line 2: this record is not valid JSON"),
        (HEADER, "no rows"),
        ("", "empty"),
        ("a,b\n1,2\n", "no known header"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\x00\x00", "Excel"),
        ("version https://git-lfs.github.com/spec/v1\n", "git-lfs"),
        (BURSTGPT.replace("ChatGPT,", ""), "line 3: the row has 5 cells"),
        (dated("16 Nov 10:00 -0500", "17 Nov 10:00 -0500"), "line 2: TIMESTAMP"),
        (dated("23:59:59", "00:00:01"), "line 2: TIMESTAMP is '23:59:59', which is not a date with"),
        (dated("23/11/16 10:00", "23/11/17 10:00"), "workload.date_order"),
        (gzip.compress(AZURE.encode(), mtime=0)[:-9], "cut short"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(content, words):
    assert words in refusal(read_trace, content)


def test_a_missing_file_or_a_folder_is_refused():
    for path in (Path("absent"), Path()):
        with pytest.raises(BadInput):
            read_trace(path)


def test_sizes_are_limited(monkeypatch):
    assert "nested too deeply" in refusal(read_conversations, '{"a":' * 200_000)
    monkeypatch.setattr(records, "MAX_BYTES", 2 * text.MIB)
    assert "limit of 2 MiB" in refusal(read_conversations, gzip.compress(b"\n" * text.MIB) * 3)
    monkeypatch.setattr(cells, "MAX_REQUESTS", 1)
    assert "workload.trace_limit" in refusal(read_trace, AZURE)
    monkeypatch.setattr(records, "MAX_BYTES", 10)
    assert "more than the limit" in refusal(read_trace, AZURE)


def test_sharegpt_reads_in_spite_of_its_known_oddities():
    def record(*messages):
        return json.dumps({"conversations": [{"from": role, "value": value} for role, value in messages]})

    records = [
        record(("gpt", "lost"), ("human", "a"), ("gpt", "b"), ("bing", "c"), ("Human", "d\ud83d")),
        record(),
        record(("system", "s"), ("user", "e")),
    ]
    assert read_conversations(saved("[\n" + ",\n".join(records) + "\n]")) == [
        Conversation((Turn("a", reply="b\n\nc"), Turn("d\ufffd")), line=2),
        Conversation((Turn("e"),), system="s", line=4),
    ]
    assert material_of(prompts="data", turns=2).warnings == [
        "Records with no user message are left out: 1, the first at data, line 3."
    ]


def test_an_array_names_the_line_of_a_bad_record():
    array = "Title\n```json\n" + json.dumps([{"prompt": "a {}"}, {"prompt": "b"}], indent=2) + "\n```\n"
    assert [conversation.line for conversation in read_conversations(saved(array))] == [4, 7]
    assert "line 7: this record is not valid JSON" in refusal(read_conversations, array.replace('"b"', "b"))
    assert "cut short" in refusal(read_conversations, array.partition("]")[0])


def test_a_character_at_the_edge_of_a_chunk_stays_whole():
    for padding in ("", "a", "aa"):
        prompt = padding + "€" * (text.MIB // 3)
        content = "".join(text.read_chunks(saved(prompt), 2 * text.MIB, legacy=True))
        assert content == prompt


def test_openai_messages_are_turns_where_several_are_asked_for():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "tool", "content": "b"},
    ]
    found = read_conversations(saved(json.dumps({"messages": messages, "max_tokens": 9})), turns=2)
    assert found == [Conversation((Turn("a"), Turn("b", 9)), line=1)]


def test_records_read_the_same_wherever_the_file_is_cut_into_chunks():
    content = '[{"a": "x\\u00e9\\n", "b": [true, -1.5e3]},\n// remark\n {"a": null}]\n'
    for size in range(3, len(content)):
        chunks = [content[start : start + size] for start in range(0, len(content), size)]
        found = list(json_records.read_records(Path(), chunks))
        assert found == [(1, {"a": "xé\n", "b": [True, -1500]}), (3, {"a": None})]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": [1, 2]}', "not text"),
        (b'{"label": "a"}', "no prompt"),
        (b'{"prompt": "a", "max_tokens": 0}', "output length"),
        (b'{"messages": []}', "no user message"),
        (b'{"messages": [{"role": "usr", "content": "a"}]}', "unknown role 'usr'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not text"),
        (b'{"prompt": "a"\n{"prompt": "b"}', "not valid JSON"),
        (b"just words", "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b'[{"prompt": "a"},', "cut short"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_line(record, words):
    message = refusal(read_conversations, PROMPTS.encode() + record)
    assert message.startswith("data, line 3: ") and words in message
