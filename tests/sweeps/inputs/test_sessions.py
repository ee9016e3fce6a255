"""Agent traffic: turns that wait for each other, a context that grows, and subrequests in parallel."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.problems import BadInput
from sweeps.client.target import Dialect, Target
from sweeps.datasets.types import Link
from sweeps.traffic.rendering import Traffic
from sweeps.traffic.sessions import draw_sessions
from sweeps.traffic.tokens import Runs
from tests.rigs.load.inputs import material_of, write_lines

IDS, CHAT = Dialect("completions", True, ()), Dialect("chat", False, ())
DELAYS = [
    {"session_id": "a", "timestamp": 0, "input_length": 400, "output_length": 30},
    {"session_id": "a", "delay": 1500, "input_length": 60, "output_length": 20},
    {"session_id": "b", "timestamp": 800, "input_length": 900, "output_length": 50},
]


def call(t, tokens, ids, api_time=1.0):
    return {"t": t, "type": "n", "in": tokens, "out": 5, "hash_ids": ids, "api_time": api_time}


def subagent(t, *requests):
    return {"t": t, "type": "subagent", "agent_id": "x", "requests": list(requests)}


WEKA = {
    "id": "one",
    "block_size": 64,
    "hash_id_scope": "local",
    "requests": [
        call(0, 130, [1, 2]),
        subagent(2, call(0, 70, [9]), call(2, 140, [9, 10])),
        subagent(2, call(2.5, 80, [9])),
        call(7, 200, [1, 2, 3], api_time=4),
        call(8, 64, [20]),
        call(12, 260, [1, 2, 3, 4]),
    ],
}


def sent(material, dialect=IDS, number=0):
    """A session's requests by step, each answered with as many 7s as it asked for."""
    due, found = Traffic(material, Target("http://127.0.0.1:1", "m"), dialect, 10).opening(number), {}
    while due:
        spec = due.pop(0)
        found[spec.turn] = spec, json.loads(bytes(spec.request).partition(b"\r\n\r\n")[2])
        reply = SimpleNamespace(text="Yes.", token_ids=[7] * spec.output_tokens, input_tokens=None)
        due += spec.follow(reply) if spec.follow else []
    return [found[step] for step in sorted(found)]


def common(one, other):
    return next(
        (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]),
        min(len(one), len(other)),
    )


def test_a_later_turn_waits_for_its_delay_and_adds_to_the_conversation():
    material = material_of(trace=write_lines("t.jsonl", DELAYS))
    assert list(material.trace.arrival_s) == [0, 0.8]
    (_, first), (spec, second) = sent(material)
    assert (spec.think_s, spec.shared_tokens, len(second["prompt"])) == (1.5, 430, 490)
    assert second["prompt"][:430] == first["prompt"] + [7] * 30
    assert [shape.input_tokens for shape in draw_sessions(material, 0).session(0, 0)] == [400, 490]
    assert [message["role"] for message in sent(material, CHAT)[1][1]["messages"]] == ["user", "assistant", "user"]
    assert list(material_of(trace="t.jsonl", trace_history="whole").trace.input_tokens) == [400, 60, 900]
    assert sent(material_of(trace="t.jsonl", max_think_s=0.2))[1][0].think_s == 0.2


def test_a_conversation_that_outgrows_the_bound_starts_afresh():
    material = material_of(trace=write_lines("t.jsonl", DELAYS[:2]), isl_max=450)
    assert [len(body["prompt"]) for _, body in sent(material)] == [400, 60]
    assert "1 turns would outgrow" in material.warnings[-1]


def test_wekas_subagents_run_in_parallel_and_the_main_agent_waits_for_them():
    trace = material_of(trace=write_lines("t.jsonl", [WEKA])).trace
    assert (list(trace.input_tokens), trace.timed) == ([130, 70, 80, 140, 200, 64, 260], False)
    after_subagents = (0, 3, 2)
    assert trace.links == [
        *(Link(), Link((0,), 1), Link((0,), 1.5), Link((1,), 1)),
        *(Link(after_subagents, 2), Link(after_subagents, 3), Link((4, 5), 1)),
    ]


def test_what_a_request_is_said_to_share_is_what_its_tokens_share():
    material = material_of(trace=write_lines("t.jsonl", [WEKA, WEKA]))
    specs, bodies = zip(*sent(material), *sent(material, number=1), strict=True)
    prompts = [body["prompt"] for body in bodies]
    shared = [
        max((common(prompt, other) for other in prompts[:step]), default=0) for step, prompt in enumerate(prompts)
    ]
    assert shared == [spec.shared_tokens for spec in specs] == [0, 0, 64, 64, 128, 0, 192] * 2
    assert [shape.shared_tokens for shape in draw_sessions(material, 0).session(0, 1)] == shared[7:]


def test_spans_become_a_session_whose_prompts_open_with_the_last_one():
    def span(start, end, tokens):
        usage = {"gen_ai.usage.input_tokens": tokens, "gen_ai.usage.output_tokens": 4} if tokens else {}
        times = {"start_time": f"2026-01-01T00:00:0{start}Z", "end_time": f"2026-01-01T00:00:0{end}Z"}
        return {"trace_id": "a", "attributes": usage} | times

    spans = [span(0, 1, 200), span(1, 2, None), span(3, 4, 300)]
    for records in (spans, [{"trace_id": "a", "spans": spans}]):
        (_, first), (spec, second) = sent(material_of(trace=write_lines("t.jsonl", records)))
        assert (spec.think_s, len(second["prompt"]), common(first["prompt"], second["prompt"])) == (2, 300, 192)


def test_timed_rows_become_sessions_when_asked():
    records = [
        {"chat_id": own, "parent_chat_id": parent, "timestamp": time, "input_length": 50 + own, "output_length": 2}
        for own, parent, time in ((0, -1, 0), (1, -1, 1.5), (2, 0, 8))
    ]
    path = write_lines("t.jsonl", records)
    assert material_of(trace=path).trace.links is None
    assert material_of(trace=path, trace_sessions=True).trace.links == [Link(), Link((0,), 8), Link()]


def test_synthetic_subrequests_branch_off_a_turn_and_the_next_turn_waits_for_them():
    material = material_of(isl=50, osl=3, turns=3, turn_isl=10, subrequests=2, subrequests_every=2)
    shapes = draw_sessions(material, 0).session(0, 0)
    assert [shape.after for shape in shapes] == [(), (0,), (1,), (1,), (1, 2, 3)]
    prompts = [body["prompt"] for _, body in sent(material)]
    assert [len(prompt) for prompt in prompts] == [shape.input_tokens for shape in shapes] == [50, 63, 76, 76, 76]
    assert common(prompts[2], prompts[3]) == common(prompts[3], prompts[4]) == 66


@pytest.mark.parametrize("key", ["trace", "prompts"])
def test_forks_inherit_the_context_and_spawns_do_not(key):
    def turn(text, **more):
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 3} | more

    records = [
        {"session_id": "root", "turns": [turn("Plan.", forks=["a"], spawns=["b"]), turn("Sum up.", delay=250)]},
        {"session_id": "a", "turns": [turn("Go on.")]},
        {"session_id": "b", "turns": [turn("Search.")]},
    ]
    material = material_of(api="chat", **{key: write_lines("t.jsonl", records)})
    assert material.conversations[0].links == (Link(), Link((0,), 0, 0), Link((0,)), Link((0, 2), 0.25, 0))
    assert [len(body["messages"]) for _, body in sent(material, CHAT)] == [1, 3, 1, 3]
    records[1]["turns"][0]["forks"] = ["a"]
    with pytest.raises(BadInput, match="circle"):
        material_of(**{key: write_lines("t.jsonl", records)})


def test_a_trace_may_hold_its_prompts():
    records = [
        {"session_id": "a", "timestamp": 1000, "text_input": "Hello.", "output_length": 4},
        {"session_id": "b", "timestamp": 0, "payload": {"prompt": "First.", "max_tokens": 2}},
        {"session_id": "a", "delay": 500, "text_input": "More."},
    ]
    material = material_of(trace=write_lines("t.jsonl", records), api="chat")
    assert list(material.trace.arrival_s) == [0, 1]
    _, (spec, body) = sent(material, CHAT, number=1)
    assert (spec.think_s, [message["content"][-5:] for message in body["messages"]]) == (
        0.5,
        ["ello.", "Yes.", "More."],
    )


@given(st.lists(st.integers(0, 2**34), max_size=4), st.integers(1, 20))
def test_blocks_built_together_are_those_built_one_by_one(serials, length):
    runs = Runs(range(5, 900), 3)
    assert runs.runs(np.array(serials, int), length).tolist() == [
        t for serial in serials for t in runs.run(serial, length)
    ]
