"""The rule that judges a ratio, and the pairing of two runs' requests."""

import numpy as np
import pytest

from sweeps.search.pairing import Curve, pair
from sweeps.settings import Level
from sweeps.stats.ratio import Ratio
from tests.rigs.results.pairs import RunInMemory
from tests.rigs.results.points import SLO, point_with


@pytest.mark.parametrize(
    ("ratio", "outcome", "too_close"),
    [
        (Ratio.of(1.1, 0.03), "better", False),
        (Ratio.of(1.1, 0.03).inverse, "worse", False),
        (Ratio.of(1.1, 0.03, among=16), "cannot tell", False),
        (Ratio.of(1.02, 0.03), "equal", True),
        (Ratio.of(1.02, 0.001), "equal", True),
        (Ratio.of(1.65, error=0.3), "better", False),
        (Ratio.of(1.002, error=0.3), "cannot tell", True),
        (Ratio.of(2, 0.03, estimate=1.02), "cannot tell", False),
    ],
)
def test_a_ratio_is_better_only_beyond_its_noise_and_the_luck_of_picking_the_best(ratio, outcome, too_close):
    assert (ratio.outcome, ratio.too_close) == (outcome, too_close)
    assert ratio.low <= ratio.value <= ratio.high


def test_the_leaders_chance_is_nine_in_ten_at_the_edge_of_a_predictions_band():
    assert Ratio.of(1.3, error=0.3).chance == pytest.approx(0.9)


def curve(seed, speed=1.0, **info):
    """Its TTFT grows with the load, and is high or low for 40 requests at a time, as the seed has it."""
    stretches = np.random.default_rng(seed).lognormal(0, 0.4, 10).repeat(40)
    points = [
        point_with(60 * stretches * load**2 / speed, Level(rate=10 * load * speed), index)
        for index, load in enumerate((0.6, 0.9, 1, 1.1, 1.2, 1.5))
    ]
    run = RunInMemory.of(points, SLO)
    run.info.update(info)
    return Curve(run)


def test_what_the_same_requests_do_to_both_runs_drops_out_of_their_ratio():
    paired, unpaired = pair(curve(0, 1.1), curve(0)), pair(curve(1, 1.1), curve(0))
    assert paired.estimate == pytest.approx(1.1**1.5, rel=0.01)
    assert max(paired.requests) < 0.2 * max(unpaired.requests)
    assert paired.ratio().outcome == "better"


def test_two_launches_differ_by_more_than_their_speed_does_and_two_predictions_not_at_all():
    measured = pair(curve(0), curve(0))
    assert measured.launches == pytest.approx(0.01 * 1.5 * 2**0.5, rel=0.1)
    assert measured.ratio().outcome == "equal"
    predictions = [curve(0, source="predicted") for _ in range(2)]
    assert pair(*predictions).ratio().within == pytest.approx(0)


def test_a_closed_loops_pace_is_as_unsure_as_its_requests_lengths():
    def closed(seed):
        stretches = np.random.default_rng(seed).lognormal(0, 0.2, 20).repeat(20)
        loads = [point_with(ttft_ms * stretches, Level(users), users - 8) for users, ttft_ms in ((8, 30), (9, 3000))]
        return Curve(RunInMemory.of(loads, SLO))

    assert max(pair(closed(0), closed(0)).requests) == 0
    assert min(pair(closed(1), closed(0)).requests) > 0.005
