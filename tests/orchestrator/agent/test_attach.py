"""Sweeps of a deployment that already runs: by its workers' metrics, and through the relay of a `pdrun serve`."""

import json

import pytest

from engines.observation import engine_of
from engines.problems import BadInput
from orchestrator.agent.measure import measure
from orchestrator.agent.relay import relayed_view, relaying
from orchestrator.agent.scrape import parse_metrics
from orchestrator.agent.view import launched_view, view_by_urls
from orchestrator.config.compose import Composer
from orchestrator.preflight.attach import attach
from orchestrator.preflight.auto import resolve_auto
from sweeps.client.target import Target
from tests.rigs.command import ROOT
from tests.rigs.load.observing import Watch, deployed, pages, vllm_page
from tests.rigs.load.scripted_server import closed_port, scripted_server
from tests.rigs.planning import VLLM_DRY_RUN, job_for
from tests.rigs.results.points import new_folder

REQUESTS = 100
SWEEP = f"""endpoint=http://127.0.0.1:1 dry_run=true workload.isl=100 workload.osl=5 load.concurrency=[1]
load.requests={REQUESTS} load.warmup_per_user=0 load.probe=false telemetry.interval_s=0"""
ENDPOINT = "endpoint=http://127.0.0.1:1"
TIMED = {"request_prefill_time_seconds_sum": 1e-4, "request_prefill_time_seconds_count": 1}


@pytest.fixture(scope="module")
def job():
    return job_for(SWEEP)


def config_for(line):
    composer = Composer(line.split())
    _, [(overrides, config)] = composer.jobs()
    return resolve_auto(composer, overrides, config, []).config


def attached(job, tmp_path, page):
    """page(role, done) gives that worker's metrics, before or after the point."""

    def answer(path):
        return 200, page(path[1:], sum(body["max_tokens"] == 5 for _, body in server.requests) == REQUESTS)

    with scripted_server() as server, pages(answer) as url:
        view = view_by_urls({role: [f"{url}/{role}"] for role in ("prefill", "decode")}, server.url)
        measure(job, Target(server.url, "m"), folder := new_folder(tmp_path), Watch(), None, view)
    point = json.loads(folder.points_file.read_text())[0]
    return {audit["name"]: audit["outcome"] for audit in point["audits"]}, point["figures"]


@pytest.mark.parametrize(
    ("prefill", "decode", "hits", "traffic", "kv_transfer", "cache_hits"),
    [
        pytest.param(100, 100, 0, "passed", "passed", "passed", id="alone"),
        pytest.param(100, 100, 40, "passed", "passed", "failed", id="alone, with hits unasked"),
        pytest.param(101, 101, 40, "passed", "passed", "unknown", id="beside one request of another's"),
        pytest.param(300, 300, 40, "warning", "unknown", "unknown", id="beside other traffic"),
        pytest.param(0, 300, 0, "warning", "failed", "unknown", id="past prefill, beside other traffic"),
        pytest.param(50, 50, 0, "unknown", "unknown", "unknown", id="half of the workers"),
        pytest.param(0, 0, 0, "failed", "failed", "unknown", id="another deployment's workers"),
    ],
)
def test_counters_that_others_moved_make_an_audit_unknown(
    job, tmp_path, prefill, decode, hits, traffic, kv_transfer, cache_hits
):
    def page(role, done):
        return vllm_page(role, done * (prefill if role == "prefill" else decode), cached=hits)

    audits, figures = attached(job, tmp_path, page)
    assert [audits[name] for name in ("traffic", "kv_transfer", "cache_hits")] == [traffic, kv_transfer, cache_hits]
    assert ("cache_hit_rate" in figures) == (traffic == "passed")


@pytest.mark.parametrize(
    ("before", "after", "start"), [(500, 30, ""), (10, 30, "process_start_time_seconds {}")], ids=["fell", "passed"]
)
def test_a_restart_makes_the_audits_unknown_and_leaves_the_point_valid(job, tmp_path, before, after, start):
    def page(role, done):
        if role == "decode":
            return vllm_page(role, done * REQUESTS)
        return f"{vllm_page(role, after if done else before, **TIMED)}\n{start.format(1000 + 60 * done)}"

    audits, figures = attached(job, tmp_path, page)
    assert (audits["traffic"], audits["kv_transfer"], figures["valid"]) == ("unknown", "unknown", True)


@pytest.mark.parametrize(
    ("file", "engine"), [("vllm/metrics-decode-1-after-transfer.txt", "vllm"), ("sglang/metrics-prefill.txt", "sglang")]
)
def test_an_engine_is_told_from_its_real_metrics(file, engine):
    assert engine_of(parse_metrics((ROOT / "tests/data" / file).read_text())) == engine


def test_urls_give_the_engine_and_the_topology_with_each_workers_dp_ranks():
    with pages(lambda path: (200, vllm_page("decode", 0, dp=4 if "d" in path else 1))) as url:
        urls = f"telemetry.urls.prefill=[{url}/1,{url}/2] telemetry.urls.decode=[{url}/d]"
        config = attach(config_for(f"{ENDPOINT} {urls}"))
    assert (config.engine.name, config.topology.label) == ("vllm", "2p_1d-dp4")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("telemetry.urls.agg=[{url}]", "for a deployment that already runs"),
        (f"{ENDPOINT} telemetry.urls.decode=[{{url}}]", "give both prefill and decode"),
        (f"{ENDPOINT} telemetry.urls.agg=[worker:8000]", "not an http or https URL"),
        (f"{ENDPOINT} telemetry.urls.agg=[{{url}},{{url}}/metrics]", "is given twice"),
        (f"{ENDPOINT} telemetry.urls.agg=[{{url}}/router]", "has none of the metrics of vllm"),
        (f"{ENDPOINT} telemetry.urls.agg=[{{url}}/off]", "HTTP 404"),
        (f"{ENDPOINT} telemetry.urls.agg=[http://127.0.0.1:{closed_port()}]", "refused"),
        ("endpoint=.", "nor the folder of a `pdrun serve`"),
        (f"endpoint={ROOT}/tests/data/run_format_1", "no deployment that stays up"),
    ],
    ids=lambda text: text.rpartition(" ")[2].partition("=")[0],
)
def test_what_cannot_be_attached_to_is_refused(line, words):
    with pages(lambda path: (404 if "off" in path else 200, "<html>")) as url, pytest.raises(BadInput, match=words):
        attach(config_for(line.format(url=url)))


@pytest.mark.parametrize(
    "deployment", ["engine=sim", "engine=vllm hardware=cpu model=tiny", "engine=vllm hardware=h100"]
)
def test_the_default_sweep_of_a_served_folder_is_that_of_its_launch(answer, deployment):
    answer(f"serve {deployment} dry_run=true out=served")
    launched, attaching = config_for(deployment), config_for("endpoint=served")
    assert (attaching.workload, attaching.load) == (launched.workload, launched.load)


def test_the_relay_gives_the_launchs_own_view_to_those_who_have_the_key():
    job, key = job_for(f"{VLLM_DRY_RUN} topology=1p2d"), {"authorization": "Bearer k"}
    with deployed(job, lambda path: (200, path)) as deployment:
        own, router = launched_view(job, deployment), deployment.plan.router.url
        with relaying(own, router, key, deployment.client) as url:
            view = relayed_view(url, router, key)
            assert [view.pages(source) for source in view.sources] == [own.pages(source) for source in own.sources]
            assert (view.series, view.facts["link"], set(view.cpu_s())) == (own.series, own.facts["link"], {"router"})
            assert (view.facts["attached"], view.facts["supervised"]) == (True, False)
            alone = deployment.client.post(f"{view.facts['prefill_url']}/v1/completions", json={}, headers=key)
            assert alone.text == "/prefill-0/v1/completions"
            with pytest.raises(OSError, match="401"):
                relayed_view(url, router, {})
            with pytest.raises(OSError, match="another program"):
                relayed_view(url, "http://127.0.0.1:1", key)
