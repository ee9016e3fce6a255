"""The agent's sweep against a scripted server: interrupted, continued, and sharing its server with other sweeps."""

from dataclasses import replace

import pandas as pd
import pytest

from orchestrator.agent.measure import measure
from orchestrator.job.channel import Progress
from orchestrator.node.errors import Stopped
from sweeps.client.target import Target
from tests.rigs.load.scripted_server import scripted_server
from tests.rigs.load.sweeping import WORKLOAD, sweep
from tests.rigs.planning import job_for
from tests.rigs.results.points import new_folder

SWEEP = """engine=sim dry_run=true workload.isl=100 workload.isl_stdev=10 workload.isl_cached=40 workload.osl=5
load.concurrency=[1,2] load.repeats=2 load.requests=4 load.warmup_per_user=0 load.probe=false"""


class Watch:
    def __init__(self, stop_when=lambda progress: False):
        self.progress, self._stop_when = Progress(), stop_when

    def check(self):
        if self._stop_when(self.progress):
            raise Stopped

    def enter(self, stage):
        pass


@pytest.fixture(scope="module")
def job():
    return job_for(SWEEP)


def prompts(server):
    """Those of the points, and not of the requests that find the server's dialect out."""
    return [tuple(body["prompt"]) for _, body in server.requests if body["max_tokens"] == 5]


def test_an_interrupted_sweep_repeats_no_point_and_no_prompt(job, tmp_path):
    folder = new_folder(tmp_path)
    with scripted_server() as server:
        target = Target(server.url, "m")
        with pytest.raises(Stopped):
            measure(job, target, folder, Watch(lambda progress: progress.point == 1), None)
        measure(job, target, folder, watch := Watch(), None)
        sent = len(server.requests)
        measure(job, target, folder, Watch(), None)
        assert len(server.requests) == sent
        assert len(set(prompts(server))) == len(prompts(server)) == 16
    summary, requests = pd.read_csv(folder.summary_file), pd.read_parquet(folder.requests_file)
    assert summary[["point", "concurrency", "repeat"]].values.tolist() == [[0, 1, 0], [1, 1, 1], [2, 2, 0], [3, 2, 1]]
    assert (requests.groupby("point").size().tolist(), requests.start_s.is_monotonic_increasing) == ([4] * 4, True)
    assert watch.progress.level == "concurrency 2, repeat 2"


def test_sweeps_with_different_salts_share_lengths_but_no_prefix(job, tmp_path):
    job = replace(job, config=replace(job.config, load=replace(job.config.load, concurrency=[1], repeats=1)))
    with scripted_server() as server:
        for salt in (0, 1):
            measure(job, Target(server.url, "m"), new_folder(tmp_path / str(salt)), Watch(), None, salt=salt)
        first, second = prompts(server)[:4], prompts(server)[4:]
    assert list(map(len, first)) == list(map(len, second))
    assert not {prompt[:4] for prompt in first} & {prompt[:4] for prompt in second}


def test_a_repeat_has_lengths_of_its_own():
    with scripted_server() as server:
        (_, first), (_, second) = sweep(server, replace(WORKLOAD, isl_stdev=30), repeats=2)
    assert list(first.input_tokens) != list(second.input_tokens)
