import time

import pytest

from orchestrator import terminal
from orchestrator.job.channel import SWEEPING, Progress
from orchestrator.launch.panel import Pace
from tests.rigs.command import wait_until
from tests.rigs.planning import job_for


@pytest.mark.parametrize(
    ("load", "left"),
    [
        # A request takes 2 s: 8 s for the rest of this point, then 1 round of warm-up and 9 more.
        ("load.concurrency=[2,4] load.requests_per_user=9 load.min_requests=0", "about 0:28 left"),
        ("load.rate=[1,2] load.requests=18", "about 0:17 left"),
        ("load.rate=[1,2,3] load.duration_s=60", "about 2:50 left"),
        ("load.concurrency=[2] load.search=true", "about 0:08 left of this point"),
    ],
)
def test_the_time_left_covers_the_points_to_come(load, left):
    pace = Pace(job_for(f"dry_run=true {load}").config.load)
    assert not pace.text(0)
    for now, done in ((0, 0), (10, 10)):
        pace.see(Progress(SWEEPING, done=done, total=18), now)
    assert pace.text(10) == left


def test_quick_steps_are_shown_once_they_add_up_to_a_silence(monkeypatch):
    terminal.say("")
    assert not terminal.Step("Quick")()
    monkeypatch.setattr(terminal._silence, "since", time.monotonic() - 2 * terminal.QUIET_S)
    assert "Quick" in str(terminal.Step("Quick")()[0])


def test_a_pipe_is_told_of_a_step_only_if_it_lasts(monkeypatch):
    said = []
    monkeypatch.setattr(terminal, "QUIET_S", 0.05)
    monkeypatch.setattr(terminal, "say", lambda text, style: said.append(text))
    with terminal.step("Quick"):
        pass
    with terminal.step("Outer"), terminal.step("Asking the parser"):
        wait_until(lambda: said)
        time.sleep(0.05)
    assert said == ["Asking the parser..."]
