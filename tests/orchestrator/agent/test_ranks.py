"""Audits of workers that have many ranks, from pages with the labels that the engines give those ranks."""

import itertools
from dataclasses import replace

import pytest

from engines.observation import forced_acceptance
from engines.process import Process
from engines.proxy.launch import pinned_routes
from engines.proxy.routing import PIN_HEADER, RANKS_HEADER
from orchestrator.agent.deployment import rank_routes
from orchestrator.agent.view import expected_link
from sweeps.audits.evidence import Subject
from sweeps.client.target import Target
from tests.rigs.load.observing import deployed, observing, vllm_page
from tests.rigs.load.scripted_server import scripted_server
from tests.rigs.load.sweeping import WORKLOAD, measure
from tests.rigs.planning import job_for

REQUESTS = 32
CLUSTER = "hardware=h100 launcher=slurm dry_run=true telemetry.interval_s=0"
SGLANG = f"engine=sglang {CLUSTER} model=deepseek_r1 hardware.memory_gib=400"
VLLM = f"engine=vllm {CLUSTER}"


def sglang_page(role, ranks, requests, head=True, sent=1.0, failed=0):
    """ranks are (tp_rank, pp_rank, dp_rank). Each counts transfers; the first node also has the tokenizer's counts."""
    lines = [f'sglang:num_requests_total{{engine_type="{role}",is_streaming="true",model_name="m"}} {REQUESTS}']
    lines = lines if head and requests else []
    for tp, pp, dp in ranks:
        labels = f'engine_type="{role}",model_name="m",moe_ep_rank="{tp}",pp_rank="{pp}",tp_rank="{tp}"'
        labels += "" if dp is None else f',dp_rank="{dp}"'
        series = {"max_total_num_tokens": 9000, "page_size": 64, "token_usage": 0, "num_running_reqs": 0}
        if requests and role == "prefill":
            count = int(requests * sent)
            series |= {"kv_transfer_total_mb_count": count, "kv_transfer_total_mb_sum": count}
            series |= {"num_transfer_failed_reqs_total": failed}
        lines += [f"sglang:{name}{{{labels}}} {value}" for name, value in series.items()]
    return "\n".join(lines)


def measured(line, page, workload=WORKLOAD):
    """page(process, done) gives that process's metrics, before or after the point; None if it does not answer."""
    job = job_for(line)

    def answer(path):
        text = page(path.split("/")[1], len(server.requests) >= REQUESTS)
        return (503, "") if text is None else (200, text)

    with scripted_server() as server, deployed(job, answer) as deployment:
        observer = observing(job, deployment)
        subject = Subject(Target(server.url, "m"), **observer.facts())
        ((point, _),) = measure(subject, workload, observer, server.requests.clear, requests=REQUESTS)
        point = observer.completed(point, job.gpus)
    return {audit.name: audit for audit in point.audits}, point.figures


@pytest.mark.parametrize(
    ("second_node", "outcome"),
    [({}, "passed"), ({"failed": 1}, "failed"), ({"sent": 0}, "failed"), (None, "unknown")],
    ids=["healthy", "its transfers fail", "it sends nothing", "it does not answer"],
)
def test_the_ranks_on_a_workers_second_node_count(second_node, outcome):
    def page(name, done):
        role, head = name.partition("-")[0], not name.endswith(".1")
        if not head and second_node is None:
            return None
        ranks = [(rank, 0, rank) for rank in (range(8) if head else range(8, 16))]
        return sglang_page(role, ranks, done * REQUESTS // 16, head, **({} if head else second_node))

    audits, _ = measured(f"{SGLANG} topology=1p-dp16-ep16_1d-dp16-ep16", page)
    assert audits["kv_transfer"].outcome == outcome, audits["kv_transfer"]


@pytest.mark.parametrize(("sent", "outcome"), [(1, "passed"), (1 / 8, "failed")])
def test_a_request_counts_once_though_every_tp_and_pp_rank_sends_a_part(sent, outcome):
    def page(name, done):
        ranks = [(tp, pp, None) for tp, pp in itertools.product(range(4), range(2))]
        return sglang_page(name.partition("-")[0], ranks, done * REQUESTS, sent=sent)

    audit = measured(f"{SGLANG} topology=1p-tp4-pp2_1d-tp4", page)[0]["kv_transfer"]
    assert (audit.outcome, f"for {REQUESTS * sent:.0f} requests" in audit.detail) == (outcome, True)


@pytest.mark.parametrize(
    ("pages", "outcome"),
    [({}, "failed"), ({"dp": 32}, "passed"), ({"block_size": 1056}, "passed")],
    ids=["evicted", "each DP rank misses once", "a block is longer than the prefix"],
)
def test_no_cache_hit_is_asked_for_that_the_workers_could_not_give(pages, outcome):
    def page(name, done):
        return vllm_page(name.partition("-")[0], done * REQUESTS, **pages)

    audits, figures = measured(VLLM, page, replace(WORKLOAD, isl_cached=70))
    assert (audits["cache_hits"].outcome, figures["cache_hit_rate"]) == (outcome, 0)


def test_a_point_gets_the_hit_rate_and_acceptance_length_of_all_ranks():
    def page(name, done):
        drafts = {"spec_decode_num_drafts_total": 2, "spec_decode_num_accepted_tokens_total": 3}
        return vllm_page(name.partition("-")[0], done * REQUESTS, dp=4, cached=64, **drafts)

    figures = measured(VLLM, page, replace(WORKLOAD, isl_cached=70))[1]
    assert (figures["cache_hit_rate"], figures["accept_length"], figures["joules_per_token"]) == (0.64, 2.5, None)


@pytest.mark.parametrize(
    ("topology", "gb_s", "outcome"),
    [
        ("1p1d", 200, "passed"),
        pytest.param("1p1d", 40, "warning", id="RDMA within a node"),
        pytest.param("1p-tp8_1d-tp8", 40, "passed", id="RDMA between nodes"),
        pytest.param("1p-tp8_1d-tp8", 1.3, "warning", id="TCP between nodes"),
        pytest.param("1p_1d-tp4", 40, "passed", id="four ranks read from one"),
    ],
)
def test_a_link_is_judged_against_the_one_that_the_placement_gives(topology, gb_s, outcome, monkeypatch):
    monkeypatch.setattr("sweeps.audits.evidence.Evidence.duration_s", 60)

    def page(name, done):
        link = {"bytes_transferred_sum": 1e9, "xfer_time_seconds_count": 1, "xfer_time_seconds_sum": 1 / gb_s}
        link = {f"nixl_{series}": value * name.startswith("decode") for series, value in link.items()}
        return vllm_page(name.partition("-")[0], done * REQUESTS, **link)

    audit = measured(f"{VLLM} topology={topology}", page)[0]["transfer_link"]
    assert audit.outcome == outcome, audit


def test_pairs_within_and_between_nodes_are_expected_to_take_their_mean_time():
    job = job_for(f"{VLLM} topology=1p-tp4_3d-tp4")
    link = expected_link(job, job.plan())
    assert (link.gb_s, link.where) == (pytest.approx(3 / (1 / 450 + 2 / 50)), "within and between nodes")


def test_every_pair_of_dp_ranks_of_every_pair_of_workers_is_warmed():
    job = job_for(f"{VLLM} topology=2p-dp2_1d-dp3")
    routes = rank_routes(list(pinned_routes(job.workers)), job.config.topology)
    assert sorted((route[PIN_HEADER], route[RANKS_HEADER]) for route in routes) == [
        (f"prefill-{worker},decode-0", f"{prefill},{decode}")
        for worker, prefill, decode in itertools.product(range(2), range(2), range(3))
    ]
    assert rank_routes([{}], job_for(VLLM).config.topology) == []


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"env": {"SGLANG_SIMULATE_ACC_LEN": "2.5"}}, "SGLANG_SIMULATE_ACC_LEN"),
        ({"env": {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "3"}}, "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"),
        ({"argv": ("--speculative-config", '{"rejection_sample_method": "synthetic"}')}, "rejection_sample_method"),
        ({"argv": ("--speculative-config.rejection_sample_method", "synthetic")}, "rejection_sample_method"),
        ({"env": {"SGLANG_SIMULATE_ACC_LEN": "-1", "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "0"}}, ""),
    ],
)
def test_forced_acceptance_is_found_in_each_engines_spelling(settings, named):
    process = replace(Process("decode-0", "decode", "n", (), "", ()), **settings)
    assert (forced_acceptance([process]) or "").partition("=")[0] == named
