"""What vLLM cannot serve, and where its prefill and decode workers must match."""

from collections.abc import Iterator

from engines.adapter import Install, Serving
from engines.flags import flag_owners, json_map, managed_env_problems, managed_flag_problems, passed_flags, release
from engines.memory import block_size
from engines.problems import Problem
from engines.rules import on_load_problems, tp_ratio_problems, transfer_choice_problems, unequal_problems
from engines.topology import Role
from engines.vllm.worker import BOOTSTRAP_PORT_ENV, CONNECTORS

OLDEST, NEWEST = (0, 32), (0, 35)
PULLS_FROM_A_PIPELINE = (0, 35)
OLDEST_NIXL, NIXL_REQUIREMENT = (1, 5), "'nixl>=1.5'"
REQUIREMENT = "'vllm>={}.{},<{}.{}' {}".format(*OLDEST, NEWEST[0], NEWEST[1] + 1, NIXL_REQUIREMENT)
PACKAGES = ("vllm", "nixl", "mooncake", "torch")
WATCHED_ENV = ("PYTORCH_CUDA_ALLOC_CONF",)

# Flags that placement and preflight depend on, and the key that sets each.
MANAGED_FLAGS = flag_owners(
    {
        "{role}.tp": "tensor-parallel-size tp prefill-context-parallel-size nnodes node-rank headless",
        "{role}.pp": "pipeline-parallel-size pp",
        "{role}.dp": "data-parallel-size dp data-parallel-size-local data-parallel-rank data-parallel-start-rank",
        "{role}.ep": "enable-expert-parallel ep",
        "{role}.gpu_memory_utilization": "gpu-memory-utilization",
        "{role}.max_num_seqs": "max-num-seqs",
        "{role}.max_num_batched_tokens": "max-num-batched-tokens",
        "{role}.kv_tokens": "kv-cache-memory-bytes",
        "{role}.block_size": "block-size",
        "{role}.chunked_prefill": "enable-chunked-prefill",
        "{role}.prefix_caching": "enable-prefix-caching",
        "{role}.eager": "enforce-eager",
        "model.path": "model served-model-name",
        "model.max_len": "max-model-len",
        "model.dtype": "dtype",
        "model.kv_dtype": "kv-cache-dtype",
        "model.quantization": "quantization",
        "launcher.visible_devices": "device-ids",
        "launcher.port": "host port master-addr master-port data-parallel-address data-parallel-rpc-port",
    }
)
MANAGED_ENV = ("VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_NIXL_SIDE_CHANNEL_HOST", BOOTSTRAP_PORT_ENV, "VLLM_HOST_IP")
# Passed through, they change what the KV cache holds or how it is laid out.
SHARED_ARGS = ("revision", "hf-overrides", "disable-hybrid-kv-cache-manager")
# How the names end of the speculative methods whose own KV is transferred with the model's.
DRAFTERS_WITH_KV = ("eagle", "eagle3", "mtp", "dflash", "dspark")
_CONNECTOR = "kv-transfer-config"


def worker_problems(serving: Serving) -> Iterator[Problem]:
    yield from on_load_problems("vLLM", serving.model, ["fp8"])
    yield from transfer_choice_problems("vLLM", serving, CONNECTORS)
    if serving.topology.disaggregated and serving.engine.transfer == "mooncake" and serving.hardware.is_cpu:
        yield Problem("engine.transfer", "vLLM's Mooncake connector needs an accelerator.", "use engine.transfer=nixl.")
    for name, role in serving.topology.roles.items():
        yield from _role_problems(serving, name, role)


def worker_warnings(serving: Serving) -> Iterator[str]:
    for name, role in serving.topology.roles.items():
        if _connector(role).get("kv_load_failure_policy") == "recompute":
            yield f"With kv_load_failure_policy=recompute on {name}, only an audit shows a failed transfer."


def install_problems(
    serving: Serving, install: Install, requirement: str = REQUIREMENT, oldest_nixl: tuple[int, ...] = OLDEST_NIXL
) -> Iterator[Problem]:
    version, on_cpu = install.versions.get("vllm"), serving.hardware.is_cpu
    cpu_build = "install vLLM's own CPU build (docs.vllm.ai, Installation, CPU) and nixl, and set engine.python."
    gpu_build = f"pip install {requirement}, or set engine.python to an interpreter that has them."
    if version is None:
        fix = f"{cpu_build if on_cpu else gpu_build} engine=sim needs no install."
        yield Problem("engine.python", f"vLLM is not installed for {install.python}.", fix)
        return
    if on_cpu != ("cpu" in version or install.platform == "darwin"):  # how vLLM itself tells
        cause = f"vLLM {version} for {install.python} is not a {'CPU' if on_cpu else 'GPU'} build."
        yield Problem("engine.python", cause, cpu_build if on_cpu else gpu_build)
    module = serving.engine.transfer
    if not serving.topology.disaggregated or module not in CONNECTORS:
        return
    found = install.versions.get(module)
    if found is None or (module == "nixl" and () < release(found) < oldest_nixl):
        state = f"is too old ({found})" if found else "is not installed"
        cause = f"{module}, which moves the KV cache and does not come with vLLM, {state} for {install.python}."
        package = "'nixl>={}.{}'".format(*oldest_nixl) if module == "nixl" else "mooncake-transfer-engine"
        yield Problem("engine.python", cause, f"{install.python} -m pip install {package}")


def installed_release(serving: Serving) -> tuple[int, ...]:
    """Empty where the install cannot be seen, so that the strictest rules hold."""
    return release(serving.version("vllm"))


def transfer_problems(serving: Serving) -> Iterator[Problem]:
    """vLLM finds most of these out only at the first request."""
    prefill, decode = serving.topology.prefill, serving.topology.decode
    uses_nixl = serving.engine.transfer != "mooncake"
    connector = "NIXL" if uses_nixl else "Mooncake"
    yield from tp_ratio_problems(connector, serving.topology)
    if uses_nixl:
        yield from _nixl_tp_problems(serving, prefill, decode)
        yield from _nixl_pp_problems(serving, prefill, decode)
        yield from _nixl_drafter_problems(prefill, decode)
    sent, received = block_size(serving.hardware, prefill), block_size(serving.hardware, decode)
    if received % sent or (sent != received and (serving.hardware.is_cpu or not uses_nixl)):
        cause = f"{connector} cannot move prefill's blocks of {sent} tokens into decode's blocks of {received}."
        yield Problem("topology.decode.block_size", cause, "give both roles the same block_size.")
    yield from _passed_mismatches(serving, prefill, decode)


def _nixl_tp_problems(serving: Serving, prefill: Role, decode: Role) -> Iterator[Problem]:
    shape, sizes = serving.model.shape, f"prefill has tp={prefill.tp} and decode tp={decode.tp}"
    if shape.kv_lora_rank:  # every rank holds the whole of an MLA cache
        return
    if prefill.tp != decode.tp and serving.model.kv_dtype == "nvfp4":
        yield Problem(
            "model.kv_dtype", f"{sizes}; an nvfp4 KV cache cannot be resplit.", "make them equal, or use fp8."
        )
    elif prefill.tp > max(decode.tp, shape.kv_heads):
        yield Problem(
            "topology.prefill.tp",
            f"{sizes}; NIXL cannot gather from more ranks than the model's {shape.kv_heads} KV heads.",
            f"use a prefill tp of at most {max(decode.tp, shape.kv_heads)}.",
        )


def _nixl_pp_problems(serving: Serving, prefill: Role, decode: Role) -> Iterator[Problem]:
    sizes = f"prefill has pp={prefill.pp} and decode pp={decode.pp}"
    if decode.pp > 1:
        cause = f"{sizes}; NixlConnector cannot load KV into a worker with pipeline parallelism."
        yield Problem("topology.decode.pp", cause, "use tp in its place, or an aggregated topology.")
    elif prefill.pp > 1 and installed_release(serving) < PULLS_FROM_A_PIPELINE:
        first = "{}.{}".format(*PULLS_FROM_A_PIPELINE)
        cause = f"{sizes}; NixlConnector cannot pull KV from a worker with pipeline parallelism before vLLM {first}."
        newer = f"vLLM {first}" if serving.install else f"engine.ignore_role_rules=true if the workers have {first}"
        if serving.engine.backend:  # Dynamo pins an older one
            newer = "engine.backend=sglang"
        yield Problem("topology.prefill.pp", cause, f"use tp in its place, or {newer}.")


def _nixl_drafter_problems(prefill: Role, decode: Role) -> Iterator[Problem]:
    sent, received = _drafter(prefill), _drafter(decode)
    if sent and received and sent != received:
        cause = f"prefill's drafter is {sent} and decode's {received}; NIXL's handshake needs them equal."
        fix = "give both roles the same method and model in speculative-config; num_speculative_tokens may differ."
        yield Problem("topology.decode.args", cause, fix)


def _drafter(role: Role) -> str | None:
    """None where vLLM works the method out from the draft model."""
    passed = passed_flags(role.args)
    config = json_map(passed.get("speculative-config") or passed.get("sc"))
    method, model = (
        config.get(name) or passed.get(f"speculative-config.{name}") or passed.get(f"spec-{name}")
        for name in ("method", "model")
    )
    if model and not method:
        return None
    known = next((name for name in DRAFTERS_WITH_KV if str(method).endswith(name)), None)
    return f"{known} with {model}" if known and model else known or "none that keeps KV"


def _passed_mismatches(serving: Serving, prefill: Role, decode: Role) -> Iterator[Problem]:
    defaults = {"kv_connector": CONNECTORS.get(serving.engine.transfer or "")}
    sent, received = (defaults | passed_flags(role.args) | _connector(role) for role in (prefill, decode))
    # A back end that only one role names may be the one that the other chooses by itself.
    named = ["attention-backend"] if sent.get("attention-backend") and received.get("attention-backend") else []
    yield from unequal_problems((*defaults, *SHARED_ARGS, *named), sent, received)


def _connector(role: Role) -> dict[str, object]:
    passed = passed_flags(role.args).get(_CONNECTOR)
    return passed if isinstance(passed, dict) else {}


def _role_problems(serving: Serving, name: str, role: Role) -> Iterator[Problem]:
    key, passed, shape = f"topology.{name}", passed_flags(role.args), serving.model.shape
    yield from role.partial_ep_problems(key, "vLLM")
    if role.dp > 1 and not shape.experts and role.tp * role.pp > serving.hardware.node_size:
        cause = "the DP ranks of a dense model would each span nodes, and vLLM gives them all one rendezvous address."
        yield Problem(f"{key}.dp", cause, f"use dp=1 and {role.dp * role.workers} workers.")
    dummy = {"load-format": "model.dummy_weights"} if serving.model.dummy_weights else {}
    yield from managed_flag_problems(f"{key}.args", passed, MANAGED_FLAGS | dummy)
    yield from managed_env_problems(f"{key}.env", role.env, MANAGED_ENV)
    if not isinstance(passed.get(_CONNECTOR, {}), dict) or any(flag.startswith(f"{_CONNECTOR}.") for flag in passed):
        fix = "write it as a map, such as {kv_connector_extra_config:{num_threads:8}}."
        yield Problem(f"{key}.args", f"{_CONNECTOR} is merged into pdrun's own, so it cannot be text.", fix)
    env = serving.watched_env(role)
    for variable in WATCHED_ENV if name != "agg" else ():
        if "expandable_segments:True" in str(env.get(variable)) and not passed.get("enable-cumem-allocator"):
            fix = f"unset it, or add {key}.args.enable-cumem-allocator=true."
            yield Problem(variable, f"vLLM refuses expandable_segments:True on a {name} worker.", fix)
