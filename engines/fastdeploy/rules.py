"""What FastDeploy cannot serve, and where its prefill and decode must match."""

import math
from collections.abc import Iterator

from engines.adapter import Install, Serving
from engines.checkpoints import block_fp8_problems
from engines.fastdeploy.flags import FASTDEPLOY, GRAPH_FLAG, MAX_SEQS, METHODS, QUANTISED_ON_LOAD, block_of, limits_of
from engines.flags import json_map, managed_flag_problems, passed_flags, release
from engines.problems import BadInput, Problem
from engines.process import Worker
from engines.rules import draft_problems, on_load_problems, passed_problems, passed_warnings, unequal_problems
from engines.topology import Role

CHECKED = (2, 6)
DISTRIBUTION = "fastdeploy-gpu"
NODE_GPUS = 8
"""It assumes nodes of this size, and knows a GPU by an index below it."""
KV_DEFAULT = {"kv_cache_quant_type": "bfloat16"}
MIN_CONTEXT = 16
RESERVED_BLOCKS = 2
TRANSFERS = ("ipc", "rdma", "ipc,rdma")
NATIVE_FAMILIES = ("deepseek_v3", "ernie4_5", "glm4_moe", "glm_moe_dsa", "gpt_oss", "qwen2", "qwen3")
"""How the model_type begins of those that it implements itself."""
MANAGED_ROUTER_FLAGS = {"host": "launcher.port", "port": "launcher.port", "splitwise": "topology"}


def setting_problems(serving: Serving) -> Iterator[Problem]:
    settings = serving.engine
    if serving.hardware.is_cpu:
        yield Problem("hardware", "pdrun runs FastDeploy on GPUs only.", "use GPUs, or engine=vllm or engine=sim.")
    if serving.install:
        yield from _install_problems(serving.install)
    yield from managed_flag_problems("engine.router_args", passed_flags(settings.router_args), MANAGED_ROUTER_FLAGS)
    if settings.router == "builtin":
        yield Problem("engine.router", "FastDeploy's workers are served by its own router only.", "remove it.")
    if settings.routing != "random":
        cause = f"FastDeploy's router picks workers at random, and has no {settings.routing} routing."
        yield Problem("engine.routing", cause, "remove it.")
    if settings.transfer not in (None, *TRANSFERS):
        yield Problem("engine.transfer", f"FastDeploy has no '{settings.transfer}' transfer.", "use ipc or rdma.")
    if settings.flush_cache:
        cause = "FastDeploy has no way to empty its prefix cache."
        yield Problem("engine.flush_cache", cause, "remove it; prompts differ between points anyway.")
    yield from _model_problems(serving)
    yield from passed_problems(FASTDEPLOY, serving, "gpu_memory_utilization")
    yield from draft_problems(FASTDEPLOY, serving, METHODS)
    for name, role in serving.topology.roles.items():
        yield from _worker_problems(name, role)
        yield from _limit_problems(serving, f"topology.{name}", role)


def transfer_problems(serving: Serving) -> Iterator[Problem]:
    prefill, decode = serving.topology.prefill, serving.topology.decode
    sizes = f"prefill has tp={prefill.tp} and decode tp={decode.tp}"
    if decode.tp not in (1, prefill.tp):
        cause = f"{sizes}; FastDeploy's router would refuse every request."
        yield Problem(
            "topology.decode.tp", cause, f"set it to {prefill.tp} or 1." if prefill.tp > 1 else "set it to 1."
        )
    elif prefill.tp != decode.tp and serving.engine.transfer == "ipc":
        yield Problem("engine.transfer", f"{sizes}; IPC needs them equal.", "make them equal, or use rdma.")
    if block_of(prefill) != block_of(decode):
        cause = f"prefill's blocks have {block_of(prefill)} tokens and decode's {block_of(decode)}."
        yield Problem("topology.decode.block_size", cause, "give both roles the same block_size.")
    sent, read = (KV_DEFAULT | json_map(FASTDEPLOY.given(role.args).get("quantization")) for role in (prefill, decode))
    yield from unequal_problems(KV_DEFAULT, sent, read)


def setting_warnings(serving: Serving) -> Iterator[str]:
    version, model = serving.version(DISTRIBUTION if serving.install else "fastdeploy"), serving.model
    yield from passed_warnings(FASTDEPLOY, serving)
    if release(version) > CHECKED:
        yield f"FastDeploy {version} is newer than the 2.6 that pdrun's flags and IPC keys were checked against."
    if model.shape.family and not model.shape.family.startswith(NATIVE_FAMILIES):
        yield f"FastDeploy has no {model.shape.family} model of its own, and runs it through PaddleFormers."


def check_shares(worker: Worker) -> None:
    """What depends on where a worker was placed."""
    size = len(worker.shares[0].gpus)
    if len(worker.shares) > 1 and size != NODE_GPUS:
        cause = f"{worker.name} would have {size} GPUs on each of its nodes, and FastDeploy assumes {NODE_GPUS}."
        raise BadInput(Problem(f"topology.{worker.role}", cause, "keep it within a node, or use nodes of 8 GPUs."))
    for share in worker.shares:
        if unusable := [gpu for gpu in share.gpus if gpu not in range(NODE_GPUS)]:
            cause = f"{worker.name} would get GPU {unusable[0]} of {share.node}; FastDeploy takes only indices 0 to 7."
            raise BadInput(Problem("launcher.visible_devices", cause, "choose among those, or use more nodes."))


def _install_problems(install: Install) -> Iterator[Problem]:
    version = install.versions.get(DISTRIBUTION, "")
    fix = f"install {DISTRIBUTION} 2.6 from PaddlePaddle's own index, or use its makers' image, and set engine.python."
    if "fastdeploy" not in install.versions:
        yield Problem("engine.python", f"FastDeploy is not installed for {install.python}.", fix)
    elif "paddle" not in install.versions:
        cause = f"{install.python} has no Paddle, so its fastdeploy is not the engine (PyPI's is another project)."
        yield Problem("engine.python", cause, fix)
    elif () < release(version) < CHECKED:
        yield Problem("engine.python", f"FastDeploy {version} derives its IPC keys in a way that can collide.", fix)


def _model_problems(serving: Serving) -> Iterator[Problem]:
    model = serving.model
    if model.dtype not in ("auto", "bfloat16"):
        yield Problem("model.dtype", f"FastDeploy has no flag for {model.dtype}.", "remove it.")
    if model.kv_dtype not in ("auto", "bfloat16"):
        cause = f"FastDeploy has no flag for a {model.kv_dtype} KV cache: it goes by the quantization config."
        yield Problem("model.kv_dtype", cause, "remove it; a role's args.quantization takes kv_cache_quant_type.")
    if model.trust_remote_code:
        yield Problem("model.trust_remote_code", "FastDeploy does not run a model's own code.", "remove it.")
    yield from on_load_problems("FastDeploy", model, QUANTISED_ON_LOAD)
    yield from block_fp8_problems("FastDeploy", model)
    if model.context_len < MIN_CONTEXT:
        yield Problem(
            "model.max_len", f"FastDeploy needs at least {MIN_CONTEXT} tokens.", f"use {MIN_CONTEXT} or more."
        )


def _worker_problems(name: str, role: Role) -> Iterator[Problem]:
    key = f"topology.{name}"
    if role.pp > 1:
        yield Problem(f"{key}.pp", f"FastDeploy has no pipeline parallelism (pp={role.pp}).", "use tp in its place.")
    if role.tp > NODE_GPUS:
        cause = f"FastDeploy cannot run tp={role.tp}: a TP group must lie within {NODE_GPUS} GPUs of one node."
        yield Problem(f"{key}.tp", cause, "lower it, and grow with dp and ep.")
    yield from role.partial_ep_problems(key, "FastDeploy")
    if name == "prefill" and role.eager is False and GRAPH_FLAG not in FASTDEPLOY.given(role.args):
        cause = "FastDeploy turns CUDA graphs off on prefill."
        yield Problem(f"{key}.eager", cause, f"remove it; {key}.args.{GRAPH_FLAG} takes cudagraph_only_prefill.")


def _limit_problems(serving: Serving, key: str, role: Role) -> Iterator[Problem]:
    limits, context, block = limits_of(serving, role), role.max_len or serving.model.context_len, block_of(role)
    if limits.seqs > MAX_SEQS:
        cause = f"FastDeploy runs at most {MAX_SEQS} sequences, not {limits.seqs:,}."
        yield Problem(f"{key}.max_num_seqs", cause, "lower it, or add workers.")
    if role.max_num_batched_tokens and not block <= limits.tokens <= limits.seqs * context:
        cause = (
            f"FastDeploy wants between a block, {block}, and max_num_seqs x model.max_len, "
            f"{limits.seqs * context:,}, not {limits.tokens:,}."
        )
        yield Problem(f"{key}.max_num_batched_tokens", cause, "bring it within those, or remove it.")
    least = context // block + RESERVED_BLOCKS
    if role.kv_tokens and math.ceil(role.kv_tokens / block) < least:
        cause = f"FastDeploy needs {least * block:,} tokens of KV for one request, not {role.kv_tokens:,}."
        yield Problem(f"{key}.kv_tokens", cause, "raise it, or lower model.max_len.")
