"""What SGLang cannot serve, and where its prefill and decode workers must match."""

from collections.abc import Iterator

from engines.adapter import Install, Serving
from engines.flags import flag_owners, managed_env_problems, managed_flag_problems, passed_flags
from engines.problems import Problem
from engines.rules import on_load_problems, tp_ratio_problems, transfer_choice_problems, unequal_problems
from engines.sglang.worker import NEWEST, OLDEST, attention_dp, dotted, installed_release
from engines.topology import Role

REQUIREMENT = f"'sglang>={dotted(OLDEST)},<={dotted(NEWEST)}'"
TRANSFERS = {
    "nixl": ("nixl", "nixl"),
    "mooncake": ("mooncake", "mooncake-transfer-engine"),
    "mooncake_tcp": ("mooncake", "mooncake-transfer-engine"),
    "mori": ("mori", "mori"),
}
"""The module that each back end imports, and the package that has it. None comes with SGLang."""
WATCHED_ENV = ("SGLANG_RUST_SERVER",)

# Flags that placement and preflight depend on, under all their names, and the key that sets each.
MANAGED_FLAGS = flag_owners(
    {
        "{role}.tp": "tp-size tensor-parallel-size nnodes node-rank",
        "{role}.pp": "pp-size pipeline-parallel-size",
        "{role}.dp": "dp-size data-parallel-size attn-dp-size attention-data-parallel-size enable-dp-attention",
        "{role}.ep": "ep ep-size expert-parallel-size",
        "{role}.gpu_memory_utilization": "mem-fraction-static",
        "{role}.kv_tokens": "max-total-tokens",
        "{role}.max_num_seqs": "max-running-requests",
        "{role}.max_num_batched_tokens": "chunked-prefill-size max-prefill-tokens",
        "{role}.block_size": "page-size",
        "{role}.prefix_caching": "disable-radix-cache",
        "{role}.eager": "disable-cuda-graph disable-decode-cuda-graph disable-prefill-cuda-graph",
        "{role}.args, flag by flag": "config",
        "model.path": "model model-path served-model-name",
        "model.max_len": "context-length",
        "model.dtype": "dtype",
        "model.kv_dtype": "kv-cache-dtype",
        "model.quantization": "quantization",
        "hardware": "device",
        "topology": "disaggregation-mode",
        "engine.transfer": "disaggregation-transfer-backend",
        "launcher.visible_devices": "base-gpu-id gpu-id-step",
        "launcher.port": "host port nccl-port dist-init-addr nccl-init-addr disaggregation-bootstrap-port",
        "PDRUN_API_KEY in the environment, which no log shows": "api-key admin-api-key",
    }
)
MANAGED_ENV = ("SGLANG_HOST_IP", "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE")
# Passed through, they change what the KV cache holds, and SGLang does not compare them.
SHARED_ARGS = ("revision", "json-model-override-args", "quantization-param-path")


def worker_problems(serving: Serving) -> Iterator[Problem]:
    model, transfer = serving.model, serving.engine.transfer or ""
    yield from transfer_choice_problems("SGLang", serving, TRANSFERS)
    if serving.topology.disaggregated and serving.hardware.is_cpu and not transfer.startswith("mooncake"):
        cause = f"SGLang gives {transfer} its KV cache as GPU memory, which a CPU's is not."
        yield Problem("engine.transfer", cause, "use engine.transfer=mooncake_tcp.")
    if serving.install:
        yield from _install_problems(serving, serving.install)
    yield from on_load_problems("SGLang", model, ["fp8"])
    if model.kv_dtype == "float16" and model.dtype != "float16":
        cause = "SGLang keeps a float16 KV cache only for a float16 model."
        yield Problem("model.kv_dtype", cause, "add model.dtype=float16, or use bfloat16.")
    if ":" in (model.path or ""):
        cause = f"SGLang takes what follows the colon in {model.path} for a LoRA adapter."
        yield Problem("model.path", cause, "rename the folder, with no colon.")
    for name, role in serving.topology.roles.items():
        yield from _role_problems(serving, f"topology.{name}", role)


def worker_warnings(serving: Serving) -> Iterator[str]:
    if not OLDEST <= installed_release(serving) <= NEWEST:
        version = dotted(installed_release(serving))
        yield f"SGLang {version} is outside the range that pdrun's flags were checked against ({REQUIREMENT})."
    topology = serving.topology
    if topology.disaggregated and topology.prefill.tp != topology.decode.tp and not serving.model.shape.kv_lora_rank:
        yield "With unequal tp SGLang moves the KV cache head by head, which it warns may be slow."


def transfer_problems(serving: Serving) -> Iterator[Problem]:
    """SGLang finds these out at the first request, or never."""
    prefill, decode = serving.topology.prefill, serving.topology.decode
    if prefill.block_size != decode.block_size:
        sent, received = (role.block_size or "its attention back end's default" for role in (prefill, decode))
        cause = f"prefill's page size is {sent} and decode's {received}; SGLang needs them equal."
        yield Problem("topology.decode.block_size", cause, "give both roles the same block_size.")
    sent_with, read_with = passed_flags(prefill.args), passed_flags(decode.args)
    yield from tp_ratio_problems("SGLang", serving.topology)
    if decode.pp not in (1, prefill.pp):
        cause = f"prefill has pp={prefill.pp} and decode pp={decode.pp}; decode's must be 1 or the same."
        yield Problem("topology.decode.pp", cause, f"set it to {' or '.join(map(str, sorted({1, prefill.pp})))}.")
    if prefill.pp > 1 and (version := installed_release(serving)) < OLDEST:
        cause = (
            f"prefill has pp={prefill.pp} and decode pp={decode.pp}; in SGLang {dotted(version)} the pipeline's stages "
            "are not known to agree on which transfers have failed."
        )
        yield Problem("topology.prefill.pp", cause, f"use SGLang {dotted(OLDEST)} or later, or tp in place of pp.")
    for flag in ("attn-cp-size", "attention-context-parallel-size"):
        if read_with.get(flag, 1) != 1:
            cause = f"prefill has {flag} {sent_with.get(flag, 1)} and decode {read_with[flag]}; decode's must be 1."
            yield Problem("topology.decode.args", cause, "remove it from decode.")
    yield from unequal_problems(SHARED_ARGS, sent_with, read_with)


def _install_problems(serving: Serving, install: Install) -> Iterator[Problem]:
    if "sglang" not in install.versions:
        fix = f"pip install {REQUIREMENT}, or set engine.python to an interpreter that has it."
        yield Problem("engine.python", f"SGLang is not installed for {install.python}.", fix)
    elif serving.topology.disaggregated and serving.engine.transfer in TRANSFERS:
        module, package = TRANSFERS[serving.engine.transfer]
        if module not in install.versions:
            cause = f"{module}, which moves the KV cache and does not come with SGLang, is not installed there."
            yield Problem("engine.python", cause, f"{install.python} -m pip install {package}")


def _role_problems(serving: Serving, key: str, role: Role) -> Iterator[Problem]:
    passed, node_size = passed_flags(role.args), serving.hardware.node_size
    dummy = {"load-format": "model.dummy_weights"} if serving.model.dummy_weights else {}
    yield from managed_flag_problems(f"{key}.args", passed, MANAGED_FLAGS | dummy)
    yield from managed_env_problems(f"{key}.env", role.env, MANAGED_ENV)
    if (serving.watched_env(role).get("SGLANG_RUST_SERVER") or "0").lower() not in ("0", "false", "no", "n"):
        yield Problem("SGLANG_RUST_SERVER", "that server uses other ports than those that pdrun reserves.", "unset it.")
    if role.dp > attention_dp(serving, role) and role.gpus_per_worker > node_size:
        cause = f"SGLang keeps a dense model's replicas on one node: {role.gpus_per_worker} GPUs, of {node_size}."
        yield Problem(f"{key}.dp", cause, f"use {key}.workers={role.workers * role.dp} with dp=1.")
    tokens, page = role.max_num_batched_tokens, role.block_size
    if tokens and page and tokens % page and role.chunked_prefill and key != "topology.decode":
        cause = f"SGLang chunks prompts by whole pages, and {tokens:,} is no multiple of block_size={page}."
        yield Problem(f"{key}.max_num_batched_tokens", cause, f"use {tokens - tokens % page + page}.")
    if (backend := passed.get("moe-a2a-backend", "none")) != "none" and role.ep != role.tp * role.dp:
        cause = f"with moe-a2a-backend {backend} SGLang spreads experts over all {role.tp * role.dp} GPUs."
        yield Problem(f"{key}.ep", cause, f"set it to {role.tp * role.dp}, not {role.ep}.")
