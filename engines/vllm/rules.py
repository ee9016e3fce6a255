"""What vLLM cannot serve, and where its prefill and decode workers must match."""

from collections.abc import Iterator
from dataclasses import replace

from engines.adapter import Install, Serving
from engines.flags import release
from engines.flags.dialect import lookup
from engines.flags.launch import Case
from engines.memory import block_size
from engines.problems import Problem, suggest
from engines.rules import (
    cache_formats,
    draft_problems,
    on_load_problems,
    passed_problems,
    passed_warnings,
    tp_ratio_problems,
    transfer_choice_problems,
    unequal_problems,
    version_warnings,
)
from engines.topology import Role, Topology
from engines.vllm.additions import CHECKED_SINCE
from engines.vllm.dialect import CONNECTOR, CONNECTORS, NEWEST, OLDEST, VLLM, connectors
from engines.vllm.limits import (
    ALL_TO_ALL_FLAGS,
    CHOOSES_FOR_BLACKWELL,
    added_all_to_all,
    case_of,
    installed_release,
    suited_all_to_all,
)
from engines.vllm.worker import KV_SIZE_FLAGS

PULLS_FROM_A_PIPELINE = NEEDS_NIXL_1_5 = (0, 35)
NIXL = (1, 5)
REQUIREMENT = "'vllm>={}.{},<{}.{}' 'nixl>=1.5'".format(*OLDEST, NEWEST[0], NEWEST[1] + 1)
PACKAGES = ("vllm", "nixl", "mooncake", "deep_ep", "torch")
WATCHED_ENV = ("PYTORCH_CUDA_ALLOC_CONF",)
# They change what the KV cache holds or how it is laid out.
SHARED_ARGS = ("revision", "hf-overrides", "disable-hybrid-kv-cache-manager")
DRAFTERS_WITH_KV = ("eagle", "eagle3", "mtp", "dflash", "dspark")
"""The speculative methods whose own KV is transferred with the model's."""
METHODS = (*DRAFTERS_WITH_KV, "draft_model", "ngram", "suffix")
RARE_METHODS = ("ngram_gpu", "dfly", "medusa", "mlp_speculator", "custom_class", "extract_hidden_states")


def worker_problems(serving: Serving) -> Iterator[Problem]:
    yield from on_load_problems("vLLM", serving.model, ["fp8"])
    yield from transfer_choice_problems("vLLM", serving, CONNECTORS)
    if serving.topology.disaggregated and serving.engine.transfer == "mooncake" and serving.hardware.is_cpu:
        yield Problem("engine.transfer", "vLLM's Mooncake connector needs an accelerator.", "use engine.transfer=nixl.")
    yield from passed_problems(VLLM, serving, "gpu_memory_utilization")
    yield from draft_problems(VLLM, serving)
    for name in serving.topology.roles:
        yield from _role_problems(case_of(serving, name))


def worker_warnings(serving: Serving) -> Iterator[str]:
    yield from version_warnings("vLLM", serving, "vllm")
    yield from passed_warnings(VLLM, serving)
    topology = serving.topology
    for name in topology.roles:
        case = case_of(serving, name)
        if case.transfers and lookup(case.given, f"{CONNECTOR}.kv_load_failure_policy") == "recompute":
            yield f"With kv_load_failure_policy=recompute on {name}, only an audit shows a failed transfer."
        yield from _all_to_all_warnings(case)
    yield from _method_warnings(serving)
    if topology.disaggregated and _mooncake_misses_nvlink(case_of(serving, "decode")):
        yield "Between nodes, vLLM's Mooncake connector takes RDMA and not NVLink by default. Try engine.transfer=nixl."
    unequal = topology.disaggregated and topology.prefill.tp != topology.decode.tp
    if unequal and serving.model.shape.linear_layers and topology.decode.prefix_caching:
        yield (
            "vLLM sizes a hybrid model's blocks by tp, and can pair some unequal sizes only with prefix caching off. "
            "If the first request fails for that, set prefix_caching=false on both roles."
        )


def _method_warnings(serving: Serving) -> Iterator[str]:
    """vLLM's parser takes any speculative method, so a wrong one shows only once a worker starts."""
    named = {case_of(serving, name).speculation.method for name in serving.topology.roles}
    for method in sorted(filter(None, named)):
        if method not in (*METHODS, *RARE_METHODS) and not method.endswith("_mtp"):
            cause = f"No vLLM that pdrun knows has the speculative method '{method}'."
            yield f"{cause} If the run fails: {suggest(method.lower(), METHODS)}"


def _mooncake_misses_nvlink(decode: Case) -> bool:
    protocol = lookup(decode.given, f"{CONNECTOR}.kv_connector_extra_config.mooncake_protocol")
    chosen = protocol or "MC_FORCE_MNNVL" in decode.role.env
    return decode.transfers_in_a_rack and decode.transfers_over("mooncake") and not chosen


def _all_to_all_warnings(case: Case) -> Iterator[str]:
    suited = suited_all_to_all(case) or ""
    chooses = suited.startswith("flashinfer") and case.release >= CHOOSES_FOR_BLACKWELL
    if case.wide_ep and not (chooses or added_all_to_all(case) or case.names(*ALL_TO_ALL_FLAGS)):
        lacking = suited.startswith("deepep") and case.serving.engine.tuning
        advice = "Install DeepEP, or choose" if lacking else "Choose"
        yield (
            f"With ep={case.role.ep}, {case.name} gathers every token on every GPU, which is vLLM's default. "
            f"{advice} all-to-all kernels with topology.{case.name}.args.all2all-backend."
        )


def install_problems(
    serving: Serving, install: Install, requirement: str = REQUIREMENT, oldest_nixl: tuple[int, ...] = ()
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
    floor = oldest_nixl or (NIXL if release(version) >= NEEDS_NIXL_1_5 else ())
    if found is None or (module == "nixl" and () < release(found) < floor):
        state = f"is too old ({found})" if found else "is not installed"
        cause = f"{module}, which moves the KV cache and does not come with vLLM, {state} for {install.python}."
        package = "'nixl>={}.{}'".format(*oldest_nixl or NIXL) if module == "nixl" else "mooncake-transfer-engine"
        yield Problem("engine.python", cause, f"{install.python} -m pip install {package}")


def transfer_problems(serving: Serving) -> Iterator[Problem]:
    """vLLM finds most of these out only at the first request."""
    prefill, decode = case_of(serving, "prefill"), case_of(serving, "decode")
    ours = CONNECTORS.get(serving.engine.transfer or "", "")
    senders, receivers = (connectors(case.given.get(CONNECTOR)) or [ours] for case in (prefill, decode))
    shared = [name for name in senders if name in receivers]
    if not shared:
        cause = f"prefill has the connector {' with '.join(senders)} and decode {' with '.join(receivers)}."
        yield Problem("topology.decode.args", cause, "give both roles the same one.")
    elif ours in shared:  # the rules of other connectors are not known
        connector = "NIXL" if (uses_nixl := ours == CONNECTORS["nixl"]) else "Mooncake"
        yield from tp_ratio_problems(connector, _without_context_ranks(serving))
        yield from _block_problems(serving, connector)
        if uses_nixl and prefill.release >= CHECKED_SINCE:
            yield from _nixl_tp_problems(serving)
            yield from _nixl_pp_problems(serving, prefill.role, decode.role)
            yield from _nixl_drafter_problems(prefill, decode)
    sent, received = (case.given | cache_formats(case.given, serving.model) for case in (prefill, decode))
    # A back end that only one role names may be the one that the other chooses by itself.
    named = ["attention-backend"] if sent.get("attention-backend") and received.get("attention-backend") else []
    yield from unequal_problems(("dtype", "kv-cache-dtype", *SHARED_ARGS, *named), sent, received)


def _without_context_ranks(serving: Serving) -> Topology:
    roles = serving.topology.roles.values()
    return Topology(None, *(replace(role, tp=role.tp // VLLM.context_ranks(role)) for role in roles))


def _block_problems(serving: Serving, connector: str) -> Iterator[Problem]:
    hardware, shape, roles = serving.hardware, serving.model.shape, serving.topology.roles.values()
    # vLLM resizes a hybrid model's blocks, and an MLA back end has its own default.
    if shape.linear_layers or (shape.kv_lora_rank and not all(role.block_size for role in roles)):
        return
    sent, received = (block_size(hardware, role) for role in roles)
    if received % sent or (sent != received and (hardware.is_cpu or connector != "NIXL")):
        cause = f"{connector} cannot move prefill's blocks of {sent} tokens into decode's blocks of {received}."
        yield Problem("topology.decode.block_size", cause, "give both roles the same block_size.")


def _nixl_tp_problems(serving: Serving) -> Iterator[Problem]:
    shape, (sent, received) = serving.model.shape, (role.tp for role in _without_context_ranks(serving).roles.values())
    sizes = f"prefill has tp={sent} and decode tp={received}"
    if shape.kv_lora_rank:  # every rank holds the whole of an MLA cache
        return
    if sent != received and serving.model.kv_dtype == "nvfp4":
        cause = f"{sizes}; an nvfp4 KV cache cannot be resplit."
        yield Problem("model.kv_dtype", cause, "make them equal, or use fp8.")
    elif sent > max(received, shape.kv_heads) and not shape.linear_layers and serving.model.known:
        cause = f"{sizes}; NIXL cannot gather from more ranks than the model's {shape.kv_heads} KV heads."
        yield Problem("topology.prefill.tp", cause, f"use a prefill tp of at most {max(received, shape.kv_heads)}.")


def _nixl_pp_problems(serving: Serving, prefill: Role, decode: Role) -> Iterator[Problem]:
    sizes = f"prefill has pp={prefill.pp} and decode pp={decode.pp}"
    if decode.pp > 1:
        cause = f"{sizes}; NixlConnector cannot load KV into a worker with pipeline parallelism."
        yield Problem("topology.decode.pp", cause, "use tp in its place, or an aggregated topology.")
    elif prefill.pp > 1 and installed_release(serving) < PULLS_FROM_A_PIPELINE:
        first = "{}.{}".format(*PULLS_FROM_A_PIPELINE)
        cause = f"{sizes}; NixlConnector cannot pull KV from a worker with pipeline parallelism before vLLM {first}."
        newer = "engine.backend=sglang" if serving.engine.backend else f"vLLM {first}"  # Dynamo pins an older one
        yield Problem("topology.prefill.pp", cause, f"use tp in its place, or {newer}.")


def _nixl_drafter_problems(prefill: Case, decode: Case) -> Iterator[Problem]:
    drafters = [case.speculation for case in (prefill, decode)]
    if "draft_model" in (drafter.method for drafter in drafters):  # vLLM may find in its config that it is EAGLE
        return
    sent, received = (
        " from ".join(filter(None, (drafter.method, drafter.draft))) if drafter.method in DRAFTERS_WITH_KV else ""
        for drafter in drafters
    )
    if sent != received:
        sent, received = (f"speculates with {name}" if name else "has no such drafter" for name in (sent, received))
        cause = f"prefill {sent}, and decode {received}. A drafter's KV moves with the model's, so both need it."
        fix = "give both the same drafter, as model.speculative.method does; the number of tokens may differ."
        yield Problem("topology.decode.args", cause, fix)


def _role_problems(case: Case) -> Iterator[Problem]:
    serving, role, given, key = case.serving, case.role, case.given, f"topology.{case.name}"
    yield from role.partial_ep_problems(key, "vLLM")
    if role.dp > 1 and not serving.model.shape.experts and role.tp * role.pp > serving.hardware.node_size:
        cause = "the DP ranks of a dense model would each span nodes, and vLLM gives them all one rendezvous address."
        yield Problem(f"{key}.dp", cause, f"use dp=1 and {role.dp * role.workers} workers.")
    if given.get("data-parallel-hybrid-lb") and role.tp * role.pp > serving.hardware.node_size:
        cause = "hybrid load balancing has a server on each node, and here one DP rank spans nodes."
        yield Problem(f"{key}.args", cause, "remove data-parallel-hybrid-lb, or lower tp.")
    if role.kv_tokens and (flags := sorted(given.keys() & KV_SIZE_FLAGS)):
        yield Problem(f"{key}.args", f"--{flags[0]} and {key}.kv_tokens both size the KV cache.", "keep one of them.")
    opposite = {"prefill": "kv_consumer", "decode": "kv_producer"}.get(case.name)
    if opposite and lookup(given, f"{CONNECTOR}.kv_role") == opposite:
        cause = f"a {case.name} worker cannot have the kv_role {opposite}."
        yield Problem(f"{key}.args", cause, f"remove kv_role from {CONNECTOR}, or use kv_both.")
    own_pool = given.get("enable-cumem-allocator") or given.get("enable-sleep-mode")
    for variable in WATCHED_ENV if case.transfers and not own_pool and case.release >= CHECKED_SINCE else ():
        if "expandable_segments:True" in serving.watched_env(role).get(variable, ""):
            # Without an IMEX channel, which only a rack of NVLink has, that allocator's KV loses NVLink inside a node.
            other = f", or add {key}.args.enable-cumem-allocator=true" if serving.hardware.multi_node_nvlink else ""
            cause = f"vLLM refuses expandable_segments:True on a {case.name} worker."
            yield Problem(variable, cause, f"unset it{other}.", forceable=True)
