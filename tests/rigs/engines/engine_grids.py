"""The topologies and settings that the parsers of LightLLM and FastDeploy must accept."""

import itertools

from tests.rigs.engines.adapters import Stack

DENSE = ("agg", "3agg-tp2", "1p1d", "2p1d", "2p-tp2_2d-tp2", "2p-tp4_3d")
EXPERTS = ("1agg-dp8-ep8", "1p-tp8_1d-dp16-ep16", "1p-tp8-dp2-ep16_2d-tp8-dp2-ep16")
SHARED = (
    {},
    {"role.max_num_seqs": 64, "role.max_num_batched_tokens": 4096, "role.gpu_memory_utilization": 0.85},
    {"role.kv_tokens": 8192, "role.prefix_caching": False, "role.eager": True},
    {"role.chunked_prefill": False, "model.max_len": 4000, "model.dtype": "bfloat16"},
)
OWN = {
    "lightllm": (
        {"engine.transfer": "nixl", "engine.routing": "least_loaded", "engine.mps": True, "engine.flush_cache": True},
        {"model.trust_remote_code": True, "role.args": {"pd-kv-page-size": 512, "llm_decode_att_backend": ["fa3"]}},
    ),
    "fastdeploy": (
        {"engine.transfer": "rdma", "engine.router_args": {"request_timeout_secs": 60}, "role.block_size": 32},
        {"model.dummy_weights": True, "role.args": {"graph_optimization_config": {"graph_opt_level": 0}, "workers": 2}},
    ),
}
DENSE_ONLY = {
    "lightllm": (
        {"model.path": "meta-llama/Llama-3.1-8B-Instruct", "model.quantization": "fp8", "model.dtype": "float16"},
        {"model.kv_dtype": "fp8", "role.args": {"kv_quant_calibration_config_path": "scales.json"}},
    ),
    "fastdeploy": ({"model.path": "meta-llama/Llama-3.1-8B-Instruct", "model.quantization": "int8"},),
}


def stacks(engine):
    spanning_tp = ("2agg-tp16",) if engine == "lightllm" else ()
    for topology, settings in itertools.product(DENSE, SHARED + OWN[engine] + DENSE_ONLY[engine]):
        yield Stack(engine, topology, settings)
    for topology, settings in itertools.product(EXPERTS + spanning_tp, SHARED + OWN[engine]):
        yield Stack(engine, topology, settings, model="deepseek_r1")


def commands(engine):
    """Each process that the engine's parser would read."""
    for stack in stacks(engine):
        assert not stack.refusal()
        yield from (process for process in stack.plan().processes if not process.on_host)
