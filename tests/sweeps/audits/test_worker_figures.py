import pytest

from sweeps.store.telemetry_file import Reading
from sweeps.telemetry.figures import counter_figures, cuda_graphs, joules_per_token

FIGURES = {"requests": 10, "input_tokens_mean": 100, "output_tok_s": 500}


def test_energy_is_that_of_every_gpu_of_both_roles_or_is_not_given():
    watts = [("prefill-0", "0", 600), ("prefill-0", "0", 200), ("decode-0", "0", 300), ("decode-0", "1:0", 300)]
    readings = [Reading(1, worker, worker[:-2], "gpu_power_w", value, gpu) for worker, gpu, value in watts]
    assert (joules_per_token(readings, FIGURES, 3), joules_per_token(readings, FIGURES, 4)) == (2, None)


def test_an_engine_that_counts_only_its_steps_gives_the_acceptance_length_too():
    counters = {"agg": {"agg-0": {"requests": 10, "tokens_generated": 310, "draft_steps": 100}}}
    assert counter_figures(counters, FIGURES) == {"cache_hit_rate": None, "accept_length": 3}


@pytest.mark.parametrize(("batches", "outcome"), [([256] * 40 + [260], "passed"), ([200, 300, 400], "warning")])
def test_a_batch_that_outgrows_the_cuda_graphs_is_named(batches, outcome):
    readings = [Reading(at, "decode-0", "decode", "running", batch) for at, batch in enumerate(batches)]
    readings += [Reading(0, "decode-1", "decode", "running", 9), Reading(0, "prefill-0", "prefill", "running", 900)]
    found = cuda_graphs(readings, {"decode": 256})
    assert found[0] == outcome and found[1].startswith(f"decode-0 ran up to {max(batches)} ")
    assert cuda_graphs(readings, {}) is None
