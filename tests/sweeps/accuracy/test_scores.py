import json
from dataclasses import replace
from pathlib import Path

import pytest

from engines.problems import BadInput
from sweeps.accuracy.scores import Score, clearly_under, load_scores, save_scores, scores_file
from sweeps.store.run_folder import RunFolder

FOLDER = RunFolder(Path())


def score(right, paired=True):
    """Of 1,000 items."""
    value = len(right) / 1000
    items = {str(item): float(item in right) for item in range(1000)} if paired else {}
    return Score("gsm8k", "exact_match", value, (value * (1 - value) / 1000) ** 0.5, 1000, True, items)


@pytest.mark.parametrize(
    ("right", "paired", "under"),
    [
        pytest.param(range(780), True, True, id="loses 20 items and wins none"),
        pytest.param(range(780), False, False, id="the same, within the errors of two unpaired scores"),
        pytest.param(range(120, 900), True, False, id="loses 120 and wins 100"),
        pytest.param(range(793), True, False, id="surely loses, but under a hundredth"),
        pytest.param(range(700), False, True, id="far under, unpaired"),
        pytest.param(range(900), True, False, id="better"),
    ],
)
def test_only_a_loss_beyond_chance_is_clearly_under(right, paired, under):
    assert bool(clearly_under([score(right, paired)], [score(range(800), paired)])) == under


def test_a_score_of_which_less_is_better_is_under_when_it_is_higher():
    low, high = (replace(score(range(count)), higher_is_better=False) for count in (100, 200))
    assert (clearly_under([high], [low]), clearly_under([low], [high])) == ([(high, low)], [])


def test_scores_of_other_tasks_are_not_compared():
    assert clearly_under([replace(score(range(0)), task="other")], [score(range(800))]) == []


@pytest.mark.parametrize("damage", [{"value": "high"}, {"value": float("nan")}, {"items": 3}, {"samples": None}])
def test_scores_are_read_back_and_a_damaged_file_is_named(damage):
    assert load_scores(FOLDER) == []
    save_scores(FOLDER, "0.4", scores := [score(range(5))])
    assert load_scores(FOLDER) == scores
    scores_file(FOLDER).write_text(json.dumps({"scores": [vars(scores[0]) | damage]}))
    with pytest.raises(BadInput, match=r"accuracy\.json"):
        load_scores(FOLDER)
