import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.sim.kv_pool import block_hashes
from engines.sim.scheduler import Limits, Scheduler, Sequence, State
from tests.rigs.planning import job_for


def scheduler(*sequences, blocks=100, seqs=8, tokens=64, chunked=True, **more):
    made = Scheduler(Limits(blocks, 4, seqs, tokens, chunked, **more))
    for sequence in sequences:
        made.add(sequence)
    return made


def step(scheduler):
    planned = scheduler.schedule()
    scheduler.finish_step(planned)
    return planned


def work(step):
    return step.decodes, list(step.batch.values())


def test_a_long_prompt_is_chunked_beside_running_decodes():
    short, long = Sequence(4, 10), Sequence(150, 1)
    engine = scheduler(short, long)
    assert [work(step(engine)) for _ in range(4)] == [(0, [4, 60]), (1, [63]), (1, [27]), (1, [])]


def test_where_prefill_goes_first_decoding_waits_for_every_prompt():
    engine = scheduler(Sequence(4, 10), Sequence(150, 1), prefill_first=True)
    assert [work(step(engine)) for _ in range(4)] == [(0, [4, 60]), (0, [64]), (0, [26]), (1, [])]


def test_without_chunking_a_prompt_waits_for_a_whole_batch():
    engine = scheduler(Sequence(40, 1), Sequence(40, 1), chunked=False)
    assert [list(step(engine).batch.values()) for _ in range(2)] == [[40], [40]]


def test_a_shared_prefix_is_computed_once_until_it_is_evicted():
    def cached(tokens):
        engine.add(sequence := Sequence(len(tokens), 1, block_hashes(tokens, 4)))
        step(engine)
        return sequence.cached

    engine, prefix = scheduler(blocks=8), list(range(10))
    assert [cached([*prefix, 90, 91]), cached([*prefix, 80, 81]), cached([*prefix, 80, 81])] == [0, 8, 8]
    cached(list(range(100, 132)))
    assert cached([*prefix, 70]) == 0


def test_decode_reserves_then_waits_for_the_transfer_then_for_a_slot():
    first, second, third = (Sequence(16, 2, pulls_kv=True) for _ in range(3))
    engine = scheduler(first, second, third, blocks=9, seqs=1)
    planned = step(engine)
    assert (planned.transfers, planned.batch, third.state, engine.pool.used) == ([first, second], {}, State.WAITING, 8)
    engine.finish_transfer(first)
    engine.finish_transfer(second)
    assert (step(engine).batch, second.state) == ({first: 1}, State.READY)
    step(engine)
    planned = step(engine)
    assert (first.state, planned.batch, planned.transfers) == (State.DONE, {second: 1}, [third])


def test_a_first_token_that_comes_with_the_kv_takes_no_step():
    engine = scheduler(sequence := Sequence(16, 2, pulls_kv=True, first_token_given=True))
    step(engine)
    engine.finish_transfer(sequence)
    planned = step(engine)
    assert (planned.given, work(planned), sequence.state) == ([sequence], (1, []), State.DONE)


def test_a_pipeline_admits_a_request_when_every_stage_has_its_kv_and_drops_it_if_one_fails():
    lucky, unlucky = Sequence(16, 2, pulls_kv=True), Sequence(16, 2, pulls_kv=True)
    engine = scheduler(lucky, unlucky, stages=3)
    step(engine)
    for sequence in (lucky, unlucky, lucky, unlucky):
        engine.finish_transfer(sequence)
    assert (step(engine).batch, engine.pool.used) == ({}, 8)
    engine.finish_transfer(lucky)
    engine.finish_transfer(unlucky, failed=True)
    assert (step(engine).batch, unlucky.state, engine.pool.used) == ({lucky: 1}, State.DONE, 4)


def test_a_preempted_sequence_finds_what_is_left_of_its_own_blocks():
    young = Sequence(16, 8, [("young", 5)])
    engine = scheduler(Sequence(4, 3), young, blocks=5)
    assert [work(step(engine)) for _ in range(4)] == [(0, [4, 16]), (1, []), (1, []), (0, [5])]


def test_kv_that_prefill_holds_stalls_its_queue():
    held, queued = Sequence(16, 1, holds_kv=True), Sequence(16, 1)
    engine = scheduler(held, queued, blocks=6)
    step(engine)
    assert (held.state, step(engine).batch) == (State.HOLDING, {})
    engine.release(held)
    assert step(engine).batch == {queued: 16}


def test_a_full_pool_preempts_the_youngest():
    old, young = Sequence(8, 8), Sequence(8, 8)
    engine = scheduler(old, young, blocks=5)
    step(engine)
    assert (step(engine).preemptions, old.state, young.state) == (1, State.RUNNING, State.WAITING)


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=24),
    st.integers(1, 16),
    st.booleans(),
    st.booleans(),
    st.none() | st.integers(0, 20),
)


def blocks_held(engine, sequences):
    own, shared = 0, {}
    for sequence in sequences:
        if sequence.decoding:
            engine.decoding.catch_up(sequence)
        assert sequence.blocks * 4 >= sequence.computed or sequence.state is State.DONE
        start = 0
        for key, end in sequence.hashes[: sequence.pinned]:
            shared[key], start = end - start, end
        own += sequence.blocks - start
    return own + sum(shared.values())


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(requests, max_size=12),
    st.tuples(st.integers(10, 30), st.integers(1, 6), st.integers(1, 40)),
    st.tuples(st.booleans(), st.integers(1, 2), st.integers(1, 3)),
)
def test_every_request_ends_and_every_block_comes_back(asked, limits, kind):
    (blocks, seqs, tokens), (prefill_first, stages, run) = limits, kind
    aborts = {
        Sequence(len(prompt), out, block_hashes(prompt, 4)[run - 1 :: run], pulls, False, pulls and given): at
        for prompt, out, pulls, given, at in asked
    }
    engine = scheduler(*aborts, blocks=blocks, seqs=seqs, tokens=tokens, prefill_first=prefill_first, stages=stages)
    for now in range(5000):
        planned = engine.schedule()
        assert planned.sums()[1] <= tokens
        assert len(engine.running) <= seqs
        for sequence in [sequence for sequence, at in aborts.items() if at == now]:
            engine.release(sequence)
        engine.finish_step(planned)
        if now % 3 == 0:
            for sequence in list(engine.transferring):
                engine.finish_transfer(sequence)
        assert engine.pool.used == blocks_held(engine, aborts) <= blocks - engine.pool.evictable
        assert engine.decoding.context == sum(sequence.computed for sequence in aborts if sequence.decoding)
        if not engine.running and not engine.queued:
            break
    assert engine.pool.used == 0
    assert all(sequence.generated == sequence.max_tokens for sequence, at in aborts.items() if at is None)


def spec(line):
    job = job_for(line)
    return job.engine.spec(job.workers[-1].settings)


def test_the_pool_follows_the_memory_fraction_and_the_kv_format():
    full, half = (spec(f"topology.decode.gpu_memory_utilization={share}").limits.kv_blocks for share in (0.9, 0.5))
    assert (full - half) * 16 * 128 * 1024 == pytest.approx(0.4 * 79.2 * 2**30, rel=0.001)  # 128 KiB a token
    narrow = spec("topology.decode.gpu_memory_utilization=0.9 model.kv_dtype=fp8")
    assert narrow.limits.kv_blocks == pytest.approx(2 * full, abs=2)


def test_step_times_respect_the_hardwares_limits():
    cost = spec("").cost
    weights_read_s, prefill_s = 15e9 / 3350e9, 2 * 7e9 * 4096 / 989e12
    assert weights_read_s < cost.step_s([(100, 1)]) < 2 * weights_read_s
    assert prefill_s < cost.step_s([(0, 4096)]) < 3 * prefill_s
    assert cost.step_s([(100, 1)] * 32) < 1.2 * cost.step_s([(100, 1)]) < cost.step_s([(8000, 1)] * 32)
    for faster in ("hardware=h200", "model=llama8b_fp8", "topology=1p_1d-tp2"):
        assert spec(faster).cost.step_s([(100, 1)]) < cost.step_s([(100, 1)])
