"""A seed gives the requests that it gave in the release at 660a841, whose digests are in tests/data/."""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sweeps.client.target import Dialect, Target
from sweeps.datasets.types import Conversation, Trace, Turn
from sweeps.settings import Workload
from sweeps.traffic.material import Material
from sweeps.traffic.rendering import Traffic
from sweeps.traffic.sessions import DRAWS, draw_sessions

DIGESTS = Path(__file__).parents[2] / "data" / "seeded_requests.json"
NUMBERS = (*range(9), DRAWS + 1)
DIALECTS = {
    "ids": Dialect("completions", True, ("usage",)),
    "generate": Dialect("generate", True, ()),
    "text": Dialect("completions", False, ("ignore_eos",), overhead=2),
    "chat": Dialect("chat", False, ("running_usage", "usage"), overhead=30),
}
VARIED = {"isl": 200, "isl_stdev": 60, "osl": 20, "osl_stdev": 8}
ROWS = np.arange(4.0), np.array([600, 1030, 520, 9]), np.array([3, 9, 1, 4]), np.arange(4)
CONVERSATIONS = [
    Conversation((Turn("Why is the sky blue?", 7), Turn("And at night?", reply="It is black."), Turn("Thanks."))),
    Conversation((Turn("Écris un poème."), Turn("Encore.", 2)), system="Be brief."),
    Conversation((Turn("Hello."),)),
]
MATERIALS = {
    "fixed": Material(Workload(100, osl=5)),
    "lognormal": Material(Workload(**VARIED, seed=1)),
    "normal": Material(Workload(**VARIED, distribution="normal", seed=2)),
    "uniform": Material(Workload(**VARIED, distribution="uniform", seed=3)),
    "prefixes": Material(Workload(**VARIED, isl_cached=64, prefix_groups=3, seed=4)),
    "turns": Material(Workload(**VARIED, isl_cached=40, prefix_groups=2, turns=3, turn_isl=12, think_s=2, seed=5)),
    "trace": Material(Workload(1, osl=1, seed=6), Trace(*ROWS)),
    "trace_blocks": Material(Workload(1, osl=1, seed=7), Trace(*ROWS, [[0, 1], [0, 1, 2], [0, 3], [4]])),
    "prompts": Material(Workload(1, osl=6, seed=8), conversations=CONVERSATIONS),
    "conversations": Material(Workload(1, osl=6, turns=3, think_s=1, api="chat", seed=9), conversations=CONVERSATIONS),
}
CASES = [
    (kind, dialect)
    for kind, material in MATERIALS.items()
    for dialect in DIALECTS
    if not (material.conversations and DIALECTS[dialect].token_ids)
]


def digest(values):
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:16]


def sent(kind, dialect):
    """Two phases of each of two repeats. Every other reply has token ids."""
    traffic = Traffic(MATERIALS[kind], Target("http://127.0.0.1:1", "m"), DIALECTS[dialect], 100, (3,))
    for repeat in (0, 0, 1, 1):
        traffic.draw(repeat)
        for number in NUMBERS:
            due = traffic.opening(number)
            while due:
                [spec] = due
                yield bytes(spec.request), spec.input_tokens, spec.output_tokens, spec.shared_tokens, spec.turn
                yield spec.think_s if spec.turn else None
                reply = SimpleNamespace(text=" Yes.", token_ids=[7, 8] * (number % 2), input_tokens=50)
                due = spec.follow(reply) if spec.follow else []
        traffic.end_phase(len(NUMBERS))


def predicted(kind):
    """The keys of shared content are numbered as they appear, since only their equality matters."""
    keys = {}
    for repeat in (0, 1):
        sessions = draw_sessions(MATERIALS[kind], repeat)
        for number in NUMBERS:
            for prompt, output, content, shared, think_s, _ in sessions.session(repeat, number):
                yield prompt, output, [(keys.setdefault(key, len(keys)), end) for key, end in content], shared, think_s


@pytest.mark.parametrize(("kind", "dialect"), CASES)
def test_a_seed_sends_the_requests_that_it_sent_in_the_release(kind, dialect):
    assert digest(sent(kind, dialect)) == json.loads(DIGESTS.read_text())[kind][dialect]


@pytest.mark.parametrize("kind", MATERIALS)
def test_a_seed_predicts_the_requests_that_it_predicted_in_the_release(kind):
    assert digest(predicted(kind)) == json.loads(DIGESTS.read_text())[kind]["predicted"]
