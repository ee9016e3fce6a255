"""TensorRT-LLM's plans and rules. The engine itself cannot run without a GPU."""

import pytest
import yaml

from tests.rigs.engines.grids import ROOMY, across_nodes
from tests.rigs.planning import flag, job_for, refusal_for

TRTLLM = f"engine=trtllm {ROOMY}"


def planned(line):
    job = job_for(TRTLLM, *line.split())
    workers = {process.role: process for process in job.plan().workers}
    return job, workers, {role: yaml.safe_load(worker.files["engine.yaml"]) for role, worker in workers.items()}


def test_a_worker_across_nodes_is_one_mpi_job_with_a_rendezvous_of_its_own():
    processes, hosts = across_nodes("engine=trtllm model=deepseek_r1 topology=2p-tp4_1d-dp16-ep16")
    first, second = processes["decode-0"], processes["decode-0.1"]
    assert first.argv[:4] == ("trtllm-llmapi-launch", "python3", "-m", "dynamo.trtllm")
    assert (first.mpi, second.mpi, bool(first.url), second.url, len(second.gpus)) == (True, True, True, "", 8)
    assert (second.env["MASTER_ADDR"], int(second.env["MASTER_PORT"]) in first.ports) == (hosts[first.node], True)
    assert len({processes[f"prefill-{index}"].env["TRTLLM_EPLB_SHM_NAME"] for index in (0, 1)}) == 2
    wanted = {"tensor_parallel_size": 16, "moe_expert_parallel_size": 16, "enable_attention_dp": True}
    assert yaml.safe_load(first.files["engine.yaml"]).items() >= wanted.items()


def test_the_neutral_keys_become_nested_settings():
    keys = "max_num_seqs=48 kv_tokens=64000 prefix_caching=false eager=true gpu_memory_utilization=0.5"
    model = "model.kv_dtype=fp8 model.speculative.method=eagle3 model.speculative.draft=a/b engine.transfer=ucx"
    _, _, settings = planned(f"{model} " + " ".join(f"topology.decode.{key}" for key in keys.split()))
    decode, cache = settings["decode"], settings["decode"]["kv_cache_config"]
    assert 0.45 < cache.pop("free_gpu_memory_fraction") < 0.5  # of what the weights leave
    assert cache == {"max_tokens": 64000, "enable_block_reuse": False, "dtype": "fp8"}
    assert (decode["max_batch_size"], decode["cuda_graph_config"]) == (48, None)
    assert decode["speculative_config"] == {
        "decoding_type": "Eagle",
        "max_draft_len": 2,
        "speculative_model_dir": "a/b",
    }
    assert [each["cache_transceiver_config"] for each in settings.values()] == [{"backend": "UCX"}] * 2


def test_the_users_settings_and_flags_win_and_are_read_back():
    typed = (
        "tensor_parallel_size=8 enable_attention_dp=true max-batch-size=16 cuda_graph_config=null stream_interval=20 "
        "kv_cache_config.free_gpu_memory_fraction=0.7 speculative_config={decoding_type:MTP,max_draft_len:3}"
    )
    job, workers, settings = planned(
        "model=deepseek_r1 " + " ".join(f"topology.decode.args.{x}" for x in typed.split())
    )
    role, decode = job.config.topology.decode, settings["decode"]
    assert (role.tp, role.dp, role.max_num_seqs, role.free_memory_fraction) == (1, 8, 16, 0.7)
    assert (flag(workers["decode"], "--max-batch-size"), "max_batch_size" in decode) == ("16", False)
    assert (decode["cuda_graph_config"], job.engine.graph_batch("decode")) == (None, None)
    assert decode["speculative_config"] == {"decoding_type": "MTP", "max_draft_len": 3}
    assert (job.engine.speculation(role).tokens, job.engine.timing(role).stream_interval) == (3, 20)


def test_what_is_added_for_speed_has_a_reason_and_can_be_turned_off():
    line = "model=deepseek_r1 topology=agg-dp8-ep8 topology.agg.max_num_seqs=512"
    job, workers, settings = planned(line)
    assert (job.engine.graph_batch("agg"), job.engine.timing(job.config.topology.agg).balance_steps) == (512, 60)
    assert {"--cuda_graph_config", "--attention_dp_config"} < workers["agg"].added.keys()
    job, _, plain = planned(f"{line} engine.tuning=false")
    assert settings["agg"].keys() - plain["agg"].keys() == {"cuda_graph_config", "attention_dp_config"}
    assert (job.engine.graph_batch("agg"), job.engine.timing(job.config.topology.agg).balance_steps) == (128, 0)


@pytest.mark.parametrize(
    ("line", "published", "proven"),
    [
        ("", ["--publish-metrics"], True),
        ("engine.version=1.2.1", ["--publish-events-and-metrics"], True),
        ("engine.version=0.8.1", [], False),
        ("engine.version=1.4.0 topology.decode.args.publish-events-and-metrics=false", [], False),
    ],
)
def test_a_transfer_is_audited_only_where_decode_counts_it(line, published, proven):
    job, workers, _ = planned(line)
    assert [word for word in workers["decode"].argv if word.startswith("--publish")] == published
    assert ("handoffs" in job.engine.counters, "cannot be proven" not in str(job.warnings)) == (proven, proven)


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("model=deepseek_r1 topology=agg-tp2-dp4", "topology.agg.dp", "use dp=8 with tp=1"),
        ("topology.decode.block_size=64", "topology.decode.args", "tokens_per_block is 32 and decode's 64"),
        ("topology.decode.args.cache_transceiver_config.backend=UCX", "topology.decode.args", "is nixl"),
        ("topology.decode.args.cache_transceiver_config=null", "topology.decode.args", "looks healthy"),
        ("topology.decode.args.extra-engine-args=a.yaml", "topology.decode.args", "each of that file's settings"),
        ("topology=1p_1d-tp2 topology.decode.args.tensor_parallel_size=4", "topology.decode.args", "would be 4"),
        ("model.speculative.method=eagle3", "model.speculative.draft", "draft model"),
    ],
)
def test_what_it_cannot_serve_is_refused(line, key, words):
    (problem,) = refusal_for(TRTLLM, *line.split()).problems
    assert (problem.key, words in str(problem)) == (key, True), problem
