import pytest

from tests.rigs.results.planners import THREE_GPUS, planner_for, shorten_curves


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    shorten_curves(monkeypatch)


@pytest.fixture
def planner():
    return planner_for(THREE_GPUS)
