"""accuracy.json, and whether one run's scores lie clearly under another's."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import NormalDist

from sweeps.store.run_folder import RunFolder, read_json, reading, write_json

CONFIDENCE = 0.975
"""One-sided, and for all of a run's scores together."""
LEAST_LOSS = 0.01
"""Of the baseline's score. A smaller loss is no reason to pass a deployment over, however sure it is."""


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    """With its filter, if it has one, as in 'exact_match,strict-match'."""
    value: float
    stderr: float | None
    samples: int
    higher_is_better: bool = True
    items: dict[str, float] = field(default_factory=dict, repr=False)
    """Each item's own score, by a hash of its prompt, where the value is their mean."""


def scores_file(folder: RunFolder) -> Path:
    return folder.path / "accuracy.json"


def save_scores(folder: RunFolder, harness: str, scores: Sequence[Score]) -> None:
    write_json(scores_file(folder), {"harness": harness, "scores": [asdict(score) for score in scores]})


def load_scores(folder: RunFolder) -> list[Score]:
    if not (file := scores_file(folder)).exists():
        return []
    with reading(file):
        return [
            Score(
                *(str(score["task"]), str(score["metric"]), _finite(score["value"])),
                None if score["stderr"] is None else _finite(score["stderr"]),
                *(int(_finite(score["samples"])), bool(score["higher_is_better"])),
                {key: _finite(value) for key, value in dict(score["items"]).items()},
            )
            for score in read_json(file)["scores"]
        ]


def clearly_under(scores: Sequence[Score], baseline: Sequence[Score]) -> list[tuple[Score, Score]]:
    """Each score that is worse than the baseline's by more than chance, with that one."""
    theirs = {(score.task, score.metric): score for score in baseline}
    pairs = [(own, theirs[own.task, own.metric]) for own in scores if (own.task, own.metric) in theirs]
    return [(own, other) for own, other in pairs if _is_worse(own, other, (1 - CONFIDENCE) / len(pairs))]


def _is_worse(own: Score, baseline: Score, chance: float) -> bool:
    sign = 1 if own.higher_is_better else -1
    if sign * (baseline.value - own.value) <= LEAST_LOSS * abs(baseline.value):
        return False
    if own.items and own.items.keys() == baseline.items.keys():
        from scipy.special import bdtr

        # Both answered the same items, so only those that they scored differently on tell anything.
        losses = [sign * (baseline.items[key] - value) for key, value in own.items.items()]
        lost, won = sum(loss > 0 for loss in losses), sum(loss < 0 for loss in losses)
        return bool(lost and bdtr(won, lost + won, 0.5) <= chance)
    if own.stderr is None or baseline.stderr is None:
        return False
    margin = NormalDist().inv_cdf(1 - chance) * math.hypot(own.stderr, baseline.stderr)
    return sign * (baseline.value - own.value) > margin


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("a score is not a number")
    return float(value)
