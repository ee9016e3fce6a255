"""Real vLLM on the CPU, with real KV transfer."""

import json
import os
import subprocess
import time
from dataclasses import replace

import pandas as pd
import pytest

from engines.process import Front, Network, NodeBinding
from engines.vllm.adapter import PARSER, with_profiler
from engines.vllm.metrics import COUNTERS
from engines.vllm.router import POLICIES, router_process
from orchestrator.agent.scrape import read_counters
from orchestrator.node import ports
from sweeps.audits.evidence import Subject
from sweeps.client.target import Target
from sweeps.settings import Workload
from sweeps.sweep import Snapshot
from tests.rigs.command import Pdrun, wait_until
from tests.rigs.engines.grids import engine_commands, parsed
from tests.rigs.load.clients import client, complete, metric, prompt_tokens, samples
from tests.rigs.load.sweeping import Quiet, failed, measure
from tests.rigs.planning import PUBLISHED, VLLM_DRY_RUN, job_for

pytestmark = pytest.mark.vllm
LAUNCH_S = 900
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = ("model=tiny", "engine=vllm", "hardware=cpu")
UNCHECKED = "engine.check_arguments=false"  # saves an import of vLLM
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "The secret word is tiger. " + "Remember it well, and tell nobody. " * 30 + "The secret word is",
    "The secret word is river. " + "Remember it well, and tell nobody. " * 30 + "The secret word is",
    "1, 1, 2, 3, 5, 8,",
]
GRID = [
    "model=tiny model.quantization=fp8 topology=agg-pp2",
    *(
        f"model=deepseek_r1 topology={topology} {router}"
        for topology in ("2p-tp4_2d-tp4", "1p-tp8_1d-tp16", "1p-tp8_1d-dp16-ep16", "2agg-tp8-pp2", "agg-tp16-dp2-ep32")
        for router in ("", "engine.router=native", "engine.router=native engine.transfer=mooncake")
    ),
    *(f"engine.router=native engine.routing={policy}" for policy in POLICIES),
]
EVERY_SETTING = (
    "model=deepseek_r1 topology=1p-tp4_1d-tp2-dp2-ep4 "
    "model.dummy_weights=true model.trust_remote_code=true model.dtype=float16 topology.decode.kv_tokens=6400 "
    "topology.decode.block_size=64 topology.decode.max_num_seqs=48 topology.decode.max_num_batched_tokens=2000 "
    "topology.decode.chunked_prefill=false topology.decode.prefix_caching=false topology.decode.eager=true "
    "topology.decode.args={seed:7,async_scheduling:false,cudagraph-capture-sizes:[1,2],disable-log-stats:false} "
    "topology.decode.args.kv-transfer-config={kv_connector_extra_config:{num_threads:2}}"
)


def test_vllms_parsers_read_our_command_lines_as_meant(vllm_python, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    lines = [*PUBLISHED.values(), *GRID, EVERY_SETTING]
    commands = engine_commands(*(f"engine=vllm {line}" for line in lines))
    commands[:0] = [with_profiler(commands[0], tool, "/traces") for tool in ("torch", "nsys")]
    mistakes = "engine.router=native engine.router_args.policy=best topology.agg.args.sead=1 topology=agg"
    *found, worker, router = parsed(PARSER, vllm_python, commands + engine_commands(f"engine=vllm {mistakes}"))
    assert ("unrecognized arguments: --sead" in worker, "invalid choice: 'best'" in router) == (True, True)
    assert [args for args in found if isinstance(args, str)] == []
    for process, args in zip(commands, found, strict=True):
        if process.role == "router":
            urls = args["worker_urls"] + args["prefill_urls"] + args["decode_urls"]
            assert (args["port"], len(urls), args["disable_retries"]) == (
                process.ports[0],
                len(process.waits_for),
                True,
            )
            continue
        sizes = [args[f"{kind}_parallel_size"] for kind in ("tensor", "pipeline", "data")]
        assert sizes[0] * sizes[1] * sizes[2] == len(process.gpus) * args["nnodes"]
        assert (args["model_tag"], args["node_rank"]) == (process.argv[2], process.node_rank)
        assert args["headless"] if process.node_rank else args["port"] == process.ports[0]
        role = (args["kv_transfer_config"] or {}).get("kv_role")
        assert role == {"prefill": "kv_producer", "decode": "kv_consumer", "agg": None}[process.role]
    assert [args["profiler_config"]["profiler"] for args in found[:2]] == ["torch", "cuda"]
    assert [(args["gpu_memory_utilization"], args["kv_cache_dtype"]) for args in found[2:5]] == [
        (0.9, "fp8"),
        (0.9, "fp8"),
        (0.5, "fp8"),
    ]
    meant = {
        "enable_expert_parallel": True,
        "load_format": "dummy",
        "dtype": "float16",
        "block_size": 64,
        "kv_cache_memory_bytes": (6400 + 64) * 61 * 576 * 2,
        "max_num_seqs": 48,
        "max_num_batched_tokens": 2000,
        "enable_chunked_prefill": False,
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "seed": 7,
        "async_scheduling": False,
        "cudagraph_capture_sizes": [1, 2],
    }
    assert {key: found[-1][key] for key in meant} == meant
    assert found[-1]["kv_transfer_config"]["kv_connector_extra_config"] == {"num_threads": 2}


def test_the_main_job(pdrun, vllm_python):
    run = pdrun.start("topology=2p1d", *TINY, f"engine.python={vllm_python}")
    run.wait_for("concurrency 1: ", LAUNCH_S)
    assert (run.finish(LAUNCH_S).status, run.leftovers()) == (0, []), run.stdout + run.stderr
    assert {(row["engine"], row["source"], row["errors"]) for row in run.summary()} == {("vllm", "measured", "0")}
    assert all("shared_device:warning" in row["flags"] and "failed" not in row["flags"] for row in run.summary())
    requests = pd.read_parquet(run.folder / "requests.parquet")
    assert (set(requests.input_tokens), set(requests.output_tokens)) == ({128}, {16})
    assert len({run.planned(name)["argv"][2] for name in ("prefill-0", "prefill-1", "decode-0")}) == 1
    for point in run.json("points.json"):
        sent, decode = point["figures"]["requests"], point["counters"]["decode"]["decode-0"]
        assert (decode["tokens_transferred"], decode["tokens_computed"], decode["failed_transfers"]) == (
            128 * sent,
            0,
            0,
        )
        assert decode["bytes_transferred"] == 128 * sent * 30 * 2 * 3 * 64 * 4
        computed = [worker["tokens_computed"] for worker in point["counters"]["prefill"].values()]
        assert sum(computed) == 128 * sent
        assert min(computed) > 0
        assert {audit["name"]: audit["outcome"] for audit in point["audits"]}["probe"] == "passed"
    assert "simulated" not in (run.folder / "report.html").read_text().lower()


def test_vllm_router_serves_a_sweep_whose_dummy_weights_need_no_hub(pdrun, vllm_python):
    small = ("model.shape.layers=2", "model.dummy_weights=true", "workload.api=chat", "load.concurrency=[2]")
    native = ("topology=1p1d", "engine.router=native", f"engine.python={vllm_python}", UNCHECKED)
    run = pdrun.run(*TINY, *native, *small, env={"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}, timeout_s=LAUNCH_S)
    assert [(row["input_tokens_mean"], "failed" in row["flags"]) for row in run.summary()] == [("128.0", False)]
    assert run.planned("router")["argv"][2] == "vllm_router.launch_router"
    (point,) = run.json("points.json")
    assert point["counters"]["decode"]["decode-0"]["tokens_transferred"] > 100 * point["figures"]["requests"]


@pytest.fixture(scope="module")
def urls(vllm_python, tmp_path_factory):
    """Two deployments at once, shared by the tests below."""
    with Pdrun(tmp_path_factory.mktemp("vllm")) as pdrun:
        common = ("serve", *TINY, f"engine.python={vllm_python}", "model.max_len=2048", UNCHECKED)
        runs = {name: pdrun.start(*common, f"topology={name}", f"out={name}") for name in ("2p1d", "agg")}
        routers = {name: run.url(LAUNCH_S) for name, run in runs.items()}
        yield routers | {p["name"]: p["url"] for run in runs.values() for p in run.json("plan.json")["processes"]}


def test_greedy_text_equals_the_aggregated_servers_and_its_kv_was_transferred(urls):
    def decode_counters():
        return [prompt_tokens(urls["decode-0"], source) for source in ("external_kv_transfer", "local_compute")]

    before = decode_counters()
    replies = [complete(urls["2p1d"], prompt, 16).json() for prompt in PROMPTS]
    texts = [reply["choices"][0]["text"] for reply in replies]
    assert texts == [complete(urls["agg-0"], prompt, 16).json()["choices"][0]["text"] for prompt in PROMPTS]
    assert len(set(texts)) == len(PROMPTS)
    assert decode_counters() == [before[0] + sum(reply["usage"]["prompt_tokens"] for reply in replies), before[1]]


@pytest.mark.parametrize(("topology", "routing"), [("2p1d", "kv_aware"), ("agg", "least_loaded")])
def test_vllm_router_counts_the_running_workers_and_gives_their_text(urls, vllm_python, topology, routing):
    native = f"engine.router=native engine.routing={routing} engine.python={vllm_python}"
    job = job_for(f"{VLLM_DRY_RUN} {native} topology={topology}")
    servers = [replace(worker, url=urls[worker.name]) for worker in job.plan().workers]
    with ports.reserve("127.0.0.1", 2, ports.ephemeral_range()) as port:
        network = Network({"here": NodeBinding("127.0.0.1", port)}, Front())
        router = router_process(job.engine.serving, servers, network)
        with subprocess.Popen(router.argv, env=os.environ | router.env) as running:
            try:
                wait_until(lambda: not ports.is_free("127.0.0.1", port) or running.poll())
                assert job.engine.is_ready(router, client.get(router.url + router.health_path).text)
                ours, theirs = (complete(url, PROMPTS[0], 2, model=MODEL) for url in (router.url, urls["agg-0"]))
                assert ours.json()["choices"][0]["text"] == theirs.json()["choices"][0]["text"]
            finally:
                running.kill()


def test_a_running_worker_reports_the_settings_that_must_agree(urls):
    report = client.get(f"{urls['decode-0']}/metrics").text
    assert job_for(VLLM_DRY_RUN).engine.must_agree(report) == {"model.kv_dtype": "auto", "block_size": "128"}


def test_chat_and_models(urls):
    body = {
        "messages": [{"role": "user", "content": "Name a colour."}],
        "max_completion_tokens": 8,
        "temperature": 0,
    }
    ours, theirs = (client.post(f"{urls[name]}/v1/chat/completions", json=body).json() for name in ("2p1d", "agg-0"))
    assert ours["choices"][0]["message"]["content"] == theirs["choices"][0]["message"]["content"] != ""
    assert client.get(f"{urls['2p1d']}/v1/models").json()["data"][0]["id"] == MODEL


def test_a_reply_that_ends_at_its_first_token(urls):
    first = complete(urls["agg-0"], PROMPTS[0], 1, return_token_ids=True).json()["choices"][0]
    for stop in ({"stop": [first["text"]]}, {"stop_token_ids": first["token_ids"]}):
        assert complete(urls["2p1d"], PROMPTS[0], 8, **stop).json()["choices"][0]["finish_reason"] == "stop"


def test_errors_pass_through(urls):
    assert complete(urls["2p1d"], [5] * 3000).status_code == 400
    assert complete(urls["2p1d"], "a", model="other").status_code == 404


def test_hanging_up_stops_the_decode(urls):
    decode, body = urls["decode-0"], {"prompt": "Count:", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    before = metric(decode, "generation_tokens_total")
    with client.stream("POST", f"{urls['2p1d']}/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        wait_until(lambda: metric(decode, "num_requests_running") == 1)
    wait_until(lambda: metric(decode, "num_requests_running") == 0)
    assert metric(decode, "generation_tokens_total") - before < 500


def test_an_endpoint_sweep_gives_chat_prompts_their_exact_length(urls, pdrun):
    sweep = ("workload=short", "workload.api=chat", "workload.isl=200", "load=minimal", "load.concurrency=[2]")
    run = pdrun.run(f"endpoint={urls['agg-0']}", *sweep, timeout_s=LAUNCH_S)
    requests = pd.read_parquet(run.folder / "requests.parquet")
    assert (set(requests.input_tokens), set(requests.output_tokens)) == ({200}, {16})


def test_the_simulator_exports_only_series_that_vllm_has(urls, pdrun):
    def series(url):
        return {(s.name, *sorted(s.labels), s.labels.get("source")) for s in samples(url)}

    simulated = pdrun.start("serve", "engine=sim", "out=sim")
    simulated.url()
    assert series(simulated.planned("decode-0")["url"]) - series(urls["decode-0"]) == set()


def audited(urls, entry, workload, seed, **load):
    """One point sent to this URL, audited by the counters of the 2p1d deployment."""

    def snapshot():
        counters, usage = {}, {}
        for name in ("prefill-0", "prefill-1", "decode-0"):
            counters.setdefault(name[:-2], {})[name] = read_counters(samples(urls[name]), COUNTERS)
            usage[name] = metric(urls[name], "kv_cache_usage_perc")
        return Snapshot(counters, usage)

    subject = Subject(Target(urls[entry], MODEL, 49152), on_cpu=True, block_size=128, real_model=True)
    observer = Quiet(snapshot, sleep=time.sleep)
    return measure(subject, replace(workload, seed=seed), observer, **{"timeout_s": 600, "probe": True} | load)[0][0]


def test_requests_that_bypass_the_transfer_make_the_point_invalid(urls):
    assert failed(audited(urls, "decode-0", Workload(isl=140, osl=2), 101)) == ["kv_transfer"]


def test_prompts_that_hit_the_prefix_cache_unasked_make_the_point_invalid(urls):
    points = [audited(urls, "2p1d", Workload(isl=140, osl=2), 102) for _ in range(3)]  # each prefill may miss once
    assert failed(points[0]) == []
    assert "cache_hits" in failed(points[1]) + failed(points[2])


@pytest.mark.parametrize(
    ("workload", "load"),
    [
        (Workload(isl=100, osl=6, api="chat", turns=2, turn_isl=60), {"concurrency": [2], "requests_per_user": 2}),
        (Workload(isl=300, isl_cached=260, osl=2), {"concurrency": [2]}),
        # The pool has 64 blocks. Each request starts in one and grows into a second, so decode must preempt.
        (Workload(isl=16, osl=120), {"rate": [100.0], "requests": 48}),
    ],
    ids=["chat", "shared prefix", "overload"],
)
def test_a_healthy_run_passes_every_audit(urls, workload, load):
    point = audited(urls, "2p1d", workload, 103 + workload.isl, **load)
    assert (point.figures["flags"], point.figures["errors"]) == ("router:unknown", 0), point.audits
    assert bool(point.counters["decode"]["decode-0"]["preemptions"]) == ("rate" in load)


def test_token_counts_equal_those_of_vllm_bench_serve(urls, vllm_python, pdrun, tmp_path):
    options = (
        f"--base-url {urls['agg-0']} --model {MODEL} --dataset-name random --random-input-len 96 --random-output-len 12"
    )
    options += " --num-prompts 4 --max-concurrency 2 --ignore-eos --save-result --result-filename peer.json"
    command = [vllm_python, "-m", "vllm.entrypoints.cli.main", "bench", "serve", *options.split()]
    peer = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"VLLM_NO_USAGE_STATS": "1"})
    assert peer.returncode == 0, peer.stderr
    theirs = json.loads((tmp_path / "peer.json").read_text())
    run = pdrun.run(
        f"endpoint={urls['agg-0']}", "workload.isl=96", "workload.osl=12", "load.concurrency=2", "load.requests=4"
    )
    ours = pd.read_parquet(run.folder / "requests.parquet").query("not warmup")
    assert (ours.input_tokens.sum(), ours.output_tokens.sum()) == (
        theirs["total_input_tokens"],
        theirs["total_output_tokens"],
    )
