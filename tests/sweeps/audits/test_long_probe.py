"""The long probe, against models that complete a phrase by looking it up in what they remember of the prompt."""

import json
import random

import pytest

from sweeps.audits.evidence import Subject
from sweeps.audits.probe import Probe
from sweeps.client.stream import Reply
from sweeps.client.target import Dialect, Target

ROUTER, PREFILL = "http://router", "http://prefill"


def whole(place, length):
    return True


def first_block(place, length):
    return place < 64


def recent(place, length):
    return length - place < 200


def nothing(place, length):
    return False


def probed(decode, prefill=whole, prefill_url=PREFILL, **facts):
    """decode and prefill tell whether the word at a place of the prompt is remembered."""
    lengths = []

    def call(target, request):
        body, reply = json.loads(request.partition(b"\r\n\r\n")[2]), Reply()
        words = body["prompt"].split()
        length = len(words)
        lengths.append(length + body["max_tokens"])
        for token in range(min(2, body["max_tokens"])):
            remembers = prefill if target.url == prefill_url and not token else decode
            place = words.index(words[-1]) + 1
            words.append(words[place] if place < length and remembers(place, length) else "the")
        reply.text = " 27" if body["prompt"].startswith("List") else f" {' '.join(words[length:])}"
        return reply

    random.seed(1)
    subject = Subject(Target(ROUTER, "m"), real_model=True, prefill_url=prefill_url, **{"prompt_tokens": 2000} | facts)
    return *Probe(subject, Dialect("completions", False, ()), call).run(), lengths


def test_a_healthy_model_completes_phrases_from_end_to_end_within_the_workloads_length():
    outcome, detail, lengths = probed(whole)
    assert (outcome, "8 of 8 phrases hidden in 2,000 tokens" in detail) == ("passed", True)
    assert 1950 < max(lengths) <= 2000


@pytest.mark.parametrize("prefill_url", [PREFILL, ROUTER, None], ids=["vLLM", "SGLang", "an endpoint"])
def test_corrupt_later_blocks_pass_the_short_probe_and_fail_the_long_one(prefill_url):
    assert probed(first_block, prefill_url=prefill_url, prompt_tokens=0)[0] == "passed"
    outcome, detail, _ = probed(first_block, prefill_url=prefill_url)
    assert (outcome, "KV of later blocks" in detail) == ("failed", True)


def test_one_corrupt_stretch_is_found_and_located():
    outcome, detail, _ = probed(lambda place, length: not 984 <= place < 1240)
    assert outcome == "failed" and "7 of 8" in detail and "near token " in detail


@pytest.mark.parametrize("prefill_url", [PREFILL, ROUTER, None])
@pytest.mark.parametrize("memory", [recent, nothing])
def test_a_weak_model_does_not_fail(memory, prefill_url):
    assert probed(memory, memory, prefill_url)[0] != "failed"


def test_a_close_call_that_tips_once_does_not_fail():
    answers = iter([False])
    assert probed(lambda place, length: next(answers, True))[0] == "passed"


def test_forced_acceptance_is_named_and_fails_nothing():
    outcome, detail, lengths = probed(nothing, forced_acceptance="SGLANG_SIMULATE_ACC_LEN")
    assert (outcome, lengths, detail.startswith("SGLANG_SIMULATE_ACC_LEN makes")) == ("unknown", [], True)
