"""The simulator in virtual time."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.sim.link import Link
from engines.sim.scheduler import Limits, Scheduler, Sequence
from engines.sim.spec import WorkerSpec
from engines.stack import STACKS, Stack
from sweeps.client.phase import Phase
from sweeps.client.target import Dialect, Target
from sweeps.datasets.types import Conversation, Trace, Turn
from sweeps.prediction.client import Client, request_table
from sweeps.prediction.cluster import Cluster, ClusterSpec
from sweeps.prediction.point import predict_point
from sweeps.settings import Level, Load, Workload
from sweeps.traffic import rendering
from sweeps.traffic.material import Material
from sweeps.traffic.sessions import draw_sessions


@dataclass(frozen=True)
class RoundCosts:
    """A step takes 10 ms, and 1 ms more for each token of a prompt. A token's KV takes 0.1 ms to move."""

    step_s: float = 0.01
    context_s: float = 0.0
    transfer_s: float = 0.0
    first_transfer_s: float = 1.0
    handover_steps: float = 0.0
    kv_bytes_per_token: float = 1000.0

    @property
    def kv_read_s_per_token(self):
        return self.context_s

    def batch_s(self, sequences, tokens, context, pairs, evenness=1):
        return self.step_s + (tokens - sequences) * 1e-3 + context * self.context_s

    def decode_line(self, sequences):
        return self.step_s, self.context_s

    def request_s(self, tokens, running=0):
        return 0.0

    def wire_s(self, tokens):
        return tokens * 1e-4


def cluster_spec(roles, stack=STACKS["vllm"], cost=None, blocks=10_000, seqs=64, tokens=1000, worker=None, **limits):
    limits = Limits(blocks, 4, seqs, tokens, **limits)
    spec = WorkerSpec("m", 4000, 100, 1, 1, True, limits, cost or RoundCosts(), stack, layers=10, prefill_chunk=tokens)
    spec = replace(spec, **worker or {})
    return ClusterSpec(dict.fromkeys(roles, spec), roles, sum(roles.values()))


def predict(deployment, level, requests=1, timeouts=None, sample_s=None, **workload):
    load = Load([1], requests=requests, min_requests=0, warmup_per_user=0, ramp_s=0, timeout_s=1e9)
    material = Material(Workload(**{"isl": 400, "osl": 11, "seed": 0} | workload))
    return predict_point(deployment, material, replace(load, **timeouts or {}), level, sample_s=sample_s)


PAIR = {"prefill": 1, "decode": 1}


@pytest.mark.parametrize(
    ("stack", "ttft_ms", "first_gap_ms"),
    [
        (Stack(), 436 + 40 + 10, 10),
        (Stack("sequential", "relayed"), 436 + 40, 10),
        (Stack("dual", "relayed", "chunks"), 436 + 10, 10),
        (Stack("dual", "relayed", "layers"), 436 + 4, 10),
        (Stack("dual", "prefill", "whole"), 436, 40 + 10),
    ],
)
def test_the_stack_decides_where_the_transfer_shows(stack, ttft_ms, first_gap_ms):
    [request] = predict(cluster_spec(PAIR, stack, tokens=100), Level(1)).measured.itertuples()
    assert (request.ttft_ms, request.first_gap_ms) == pytest.approx((ttft_ms, first_gap_ms))
    assert request.e2e_ms == pytest.approx(ttft_ms + first_gap_ms + 90)


def test_under_dual_dispatch_prefill_waits_until_decode_has_room():
    def second_ttft_ms(stack):
        deployment = cluster_spec(PAIR, stack)
        small = replace(deployment.specs["decode"], limits=Limits(150, 4, 8, 1000))
        deployment = replace(deployment, specs=deployment.specs | {"decode": small})
        return predict(deployment, Level(2), requests=2, osl=101).measured.ttft_ms.max()

    first_ends_ms = 409 + 40 + 1000
    assert second_ttft_ms(Stack("sequential", "relayed")) == pytest.approx(first_ends_ms + 40)
    assert second_ttft_ms(Stack("dual", "relayed")) == pytest.approx(first_ends_ms + 409 + 40)


def test_one_ranks_prompt_stalls_the_ranks_that_step_with_it():
    def slowest_ms(lockstep):
        deployment = cluster_spec({"agg": 1}, worker={"lanes": 2, "lockstep": lockstep})
        cluster, traffic = Cluster(deployment), draw_sessions(Material(Workload(400, osl=11, seed=0)), 0)
        requests = Client(Phase(None, 2, 1e6, np.array([0, 0.45])), cluster, partial(traffic.session, 0)).run()
        return request_table(requests, 0, False).e2e_ms[0]

    assert (slowest_ms(False), slowest_ms(True)) == pytest.approx((409 + 100, 409 + 100 + 399))


def test_a_busy_prefill_worker_hands_over_late_and_an_idle_one_at_once():
    deployment = cluster_spec(PAIR, Stack(first_token="relayed"), RoundCosts(handover_steps=0.5), tokens=400)
    ttft_ms = predict(deployment, Level(2), requests=2).measured.ttft_ms
    assert list(ttft_ms) == pytest.approx([409 * 1.5 + 40, 409 * 2 + 40], abs=10)


def test_speculation_divides_the_steps_by_the_accept_length():
    point = predict(cluster_spec({"agg": 1}, accept_length=2.5), Level(1), osl=101)
    assert point.measured.tpot_ms[0] == pytest.approx(10 / 2.5)
    assert point.counters["agg"]["agg-0"]["draft_steps"] == pytest.approx(40)


def test_only_the_first_transfer_from_each_peer_is_slow():
    link, sequence = Link(cluster_spec(PAIR).specs["decode"]), Sequence(400, 1, blocks=100)
    waits = [link.move(sequence, now, peer)[0] - now for now, peer in ((0, "a"), (2, "b"), (4, "a"), (6, "b"))]
    assert waits == pytest.approx([1.04, 1.04, 0.04, 0.04])


def test_a_stage_that_fails_drops_the_request():
    faulty = replace(cluster_spec(PAIR, stages=2), fault=lambda leg, stage: stage == 1 and leg.request.start == 0)
    point = predict(faulty, Level(1), requests=2)
    assert list(point.measured.error.isna()) == [False, True]
    assert point.measured.ttft_ms[1] == pytest.approx(409 + 20 + 10)
    assert point.counters["decode"]["decode-0"]["failed_transfers"] == 1


def test_time_limits_end_requests_as_the_client_does():
    agg = cluster_spec({"agg": 1}, seqs=1)
    errors = [
        predict(agg, Level(2), requests=2, timeouts={key: 0.7}).measured.error.tolist()[1]
        for key in ("timeout_s", "request_timeout_s", "idle_timeout_s")
    ]
    assert [error.split("load.")[1].split("=")[0] for error in errors] == [
        *("timeout_s", "request_timeout_s", "idle_timeout_s")
    ]


def test_prefixes_and_earlier_turns_come_from_the_cache():
    point = predict(cluster_spec({"agg": 1}), Level(1), requests=4, isl_cached=200, turns=2, turn_isl=40)
    assert list(point.measured.input_tokens) == [400, 451, 400, 451]
    assert point.counters["agg"]["agg-0"]["tokens_cached"] == 0 + 408 + 200 + 408


def test_routing_by_cache_keeps_a_conversation_on_its_worker():
    def cached(routing):
        point = predict(replace(cluster_spec({"agg": 2}), routing=routing), Level(1), requests=2, turns=2)
        return sum(worker["tokens_cached"] for worker in point.counters["agg"].values())

    assert (cached("round_robin"), cached("kv_aware")) == (0, 408)


def test_a_trace_is_replayed_with_its_shared_blocks():
    lengths = np.array([1024, 1100]), np.array([3, 5])
    trace = Trace(np.array([0.0, 10.0]), *lengths, lines=np.arange(2), block_ids=[[0, 1], [0, 2, 3]])
    load = Load([1], min_requests=0, timeout_s=100)
    point = predict_point(cluster_spec({"agg": 1}), Material(Workload(1, osl=1), trace), load, Level(speed=2))
    assert np.diff(point.measured.start_s) == pytest.approx([5])
    assert (list(point.measured.shared_tokens), point.counters["agg"]["agg-0"]["tokens_cached"]) == ([0, 512], 512)


def test_the_lengths_of_own_prompts_are_guessed_from_their_text():
    conversation = Conversation((Turn("word" * 100, 7), Turn("word" * 10, 3)), system="word" * 20)
    session = draw_sessions(Material(Workload(1, osl=1, turns=2), conversations=[conversation]), 0).session(0, 0)
    assert [(ask.input_tokens, ask.output_tokens) for ask in session] == [(124, 7), (141, 3)]


def test_the_requests_are_those_that_a_server_would_be_sent():
    material = Material(Workload(300, 100, osl=50, osl_stdev=20, isl_cached=20, seed=5))
    real = rendering.Traffic(material, Target("http://127.0.0.1:1", "m"), Dialect("completions", True, ()), 20)
    real.draw(1)
    sent, virtual = [real.opening(number)[0] for number in range(20)], draw_sessions(material, 1)
    assert [virtual.session(0, number)[0][:2] for number in range(20)] == [
        (ask.input_tokens, ask.output_tokens) for ask in sent
    ]


@pytest.mark.parametrize(("osl_stdev", "spread"), [(0, 0), (5, 0.25)])
def test_one_slot_waits_as_pollaczek_and_khinchine_say(osl_stdev, spread):
    """M/D/1 and M/G/1, at 60% utilisation."""
    point = predict(cluster_spec({"agg": 1}, seqs=1), Level(rate=6), 12_000, isl=1, osl=10, osl_stdev=osl_stdev)
    service_s = point.measured.output_tokens * 0.01
    assert service_s.var() / service_s.mean() ** 2 == pytest.approx(spread, abs=0.03)
    wait_s = 6 * (service_s**2).mean() / 2 / (1 - 6 * service_s.mean())
    assert point.measured.ttft_ms.mean() / 1000 - 0.01 == pytest.approx(wait_s, rel=0.06)


def test_a_closed_loop_keeps_littles_law_and_the_bottlenecks_rate():
    point = predict(cluster_spec(PAIR, tokens=400), Level(8), requests=400, sample_s=0.1)
    figures, steady = point.figures, point.measured[8:]
    assert figures["steady_req_s"] == pytest.approx(1 / 0.409, rel=0.005)
    assert figures["steady_req_s"] * steady.duration_s.mean() == pytest.approx(8, rel=0.005)
    assert [figures["itl_ms_p50"], figures["itl_ms_mean"]] == pytest.approx([10, 10])
    assert 250 <= len({reading.time_s for reading in point.readings}) <= 500


deployments = st.builds(
    cluster_spec,
    st.sampled_from([{"agg": 1}, {"agg": 2}, PAIR, {"prefill": 2, "decode": 2}]),
    st.sampled_from([*STACKS.values(), Stack("dual", "prefill")]),
    st.just(RoundCosts(step_s=0.0101, context_s=1.37e-5, transfer_s=0.00123)),
    blocks=st.integers(60, 150),
    seqs=st.integers(1, 8),
    tokens=st.integers(8, 100),
    prefill_first=st.booleans(),
    stages=st.integers(1, 3),
    accept_length=st.sampled_from([1, 2]),  # a fraction is rounded in a step's context, and not in a leap's
    recv_interval=st.sampled_from([1, 3]),
)
in_lockstep = st.builds(
    cluster_spec,
    st.sampled_from([{"agg": 1}, PAIR]),
    st.sampled_from(list(STACKS.values())),
    st.just(RoundCosts(step_s=0.0101, transfer_s=0.00123, handover_steps=0.5)),
    blocks=st.integers(60, 150),
    seqs=st.integers(1, 8),
    tokens=st.integers(8, 100),
    worker=st.fixed_dictionaries({"lanes": st.just(3), "lockstep": st.just(True), "balance_steps": st.integers(0, 4)}),
    accept_length=st.sampled_from([1, 2.4]),
)
deployments |= in_lockstep
workloads = st.builds(
    Workload,
    st.just(30),
    st.just(10),
    osl=st.just(20),
    osl_stdev=st.just(10),
    isl_cached=st.sampled_from([0, 16]),
    turns=st.integers(1, 2),
    seed=st.integers(0, 1000),
)


def run(deployment, workload, timeout_s=None):
    cluster, traffic = Cluster(deployment), draw_sessions(Material(workload), 0)
    arrivals_s = np.random.default_rng(workload.seed).exponential(0.05, 20).cumsum()
    phase = Phase(None, 20, 1e6, arrivals_s, request_timeout_s=timeout_s)
    return cluster, request_table(Client(phase, cluster, lambda number: traffic.session(0, number)).run(), 0, False)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(deployments, workloads, st.none() | st.floats(0.01, 1), st.booleans())
def test_requests_and_blocks_are_conserved_through_aborts_and_failures(deployment, workload, timeout_s, faulty):
    fault = (lambda leg, stage: (leg.prompt_tokens + stage) % 5 == 0) if faulty else None
    cluster, requests = run(replace(deployment, fault=fault), workload, timeout_s)
    cluster.clock.run()
    succeeded = requests[requests.error.isna()]
    assert (requests.turn == 0).sum() == 20
    assert requests.duration_s.notna().all()
    assert len(succeeded) == 20 * workload.turns or timeout_s or faulty
    *_, last_role = cluster.counters().values()
    assert sum(worker["requests"] for worker in last_role.values()) == len(succeeded)
    assert sum(worker["tokens_generated"] for worker in last_role.values()) == succeeded.output_tokens.sum()
    assert all(value == 0 for *_, value in cluster.gauges())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(deployments, workloads)
def test_leaping_changes_nothing(deployment, workload):
    _, leapt = run(deployment, workload)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "repeats", lambda scheduler, step: 1)
        _, stepped = run(deployment, workload)
    for column in ("ttft_ms", "first_gap_ms", "e2e_ms"):
        np.testing.assert_allclose(leapt[column], stepped[column], rtol=1e-6)
