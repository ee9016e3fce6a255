"""A sweep in the test's own process."""

from contextlib import nullcontext
from dataclasses import replace

from sweeps.audits.evidence import Subject
from sweeps.client.target import Target
from sweeps.search.next_level import next_level
from sweeps.settings import Load, Slo, Workload
from sweeps.sweep import Snapshot, Sweep
from sweeps.traffic.material import load_material
from tests.rigs.load.scripted_server import healthy_stream

WORKLOAD = Workload(isl=100, osl=5)
LAX = Slo(30_000, 30_000)
LOAD = Load(
    concurrency=[1],
    requests_per_user=4,
    seconds_per_rate=1,
    min_requests=0,
    timeout_s=30,
    warmup_per_user=0,
    ramp_s=0,
    probe=False,
    outage_s=10,
)


class Quiet:
    """An observer that shows nothing and does not wait."""

    def __init__(self, snapshot=Snapshot, flush_caches=lambda: None, sleep=lambda seconds: None):
        self.snapshot, self.flush_caches, self.sleep = snapshot, flush_caches, sleep
        self.waits = []

    def recording(self, point):
        return nullcontext()

    def tick(self):
        pass

    def progress(self, *counts):
        pass

    def live(self, figures):
        self.figures = figures

    def waiting(self, what):
        self.waits += [what] if what else []

    def replies(self, point, replies):
        self.texts = [text for _, text in replies]


def measure(subject, workload=WORKLOAD, observer=None, on_ready=lambda: None, slo=LAX, salt=(), **load):
    """Each point, with the table of its measured requests."""
    load = replace(LOAD, **load)
    running = Sweep(subject, load_material(workload), load, slo, observer or Quiet(), salt)
    on_ready()
    points = []
    while level := next_level(load, slo, [point.figures for point, _ in points]):
        point, tables = running.measure(len(points), level)
        points.append((point, tables[1]))
    return points


def sweep(server, workload=WORKLOAD, observer=None, subject=None, **load):
    """Against a scripted server, whose list of requests then starts after those that found its dialect out."""
    facts = Subject(Target(server.url, "m", extra_body=workload.extra_body), 2, block_size=16, **subject or {})
    return measure(facts, workload, observer, server.requests.clear, **load)


def when_measured(reply):
    """The short requests around a sweep get a healthy reply."""
    return lambda body: (reply if body["max_tokens"] == WORKLOAD.osl else healthy_stream)(body)


def failed(point):
    return [audit.name for audit in point.audits if audit.outcome == "failed"]
