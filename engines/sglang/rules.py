"""What SGLang cannot serve, and where its prefill and decode workers must match."""

from collections.abc import Iterator

from engines.adapter import Install, Serving
from engines.flags.dialect import count
from engines.flags.launch import Case
from engines.memory import memory_fraction
from engines.problems import Problem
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
from engines.sglang import limits
from engines.sglang.dialect import ALGORITHMS, NEWEST, OLDEST, SGLANG
from engines.sglang.limits import STAGING, case_of, installed_release, ranks

REQUIREMENT = "'sglang>={}.{}.{},<{}.{}'".format(*OLDEST, NEWEST[0], NEWEST[1] + 1)
TRANSFERS = {
    "nixl": ("nixl", "nixl"),
    "mooncake": ("mooncake", "mooncake-transfer-engine"),
    "mooncake_tcp": ("mooncake", "mooncake-transfer-engine"),
    "mori": ("mori", "mori"),
}
"""The module that each back end imports, and the package that has it. None comes with SGLang."""
WATCHED_ENV = ("SGLANG_RUST_SERVER",)
PACKAGES = (*dict.fromkeys(module for module, _ in TRANSFERS.values()), "deep_ep", "torch")
"""What a worker may need beside SGLang."""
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
    yield from passed_problems(SGLANG, serving, "gpu_memory_utilization", "static_memory_fraction")
    yield from draft_problems(SGLANG, serving, ALGORITHMS)
    for name in serving.topology.roles:
        yield from _role_problems(case_of(serving, name))


def worker_warnings(serving: Serving) -> Iterator[str]:
    version, topology = installed_release(serving), serving.topology
    if not (version >= OLDEST and version[:2] <= NEWEST[:2]):
        found = serving.version("sglang")
        yield f"SGLang {found} is outside the range that pdrun's flags were checked against ({REQUIREMENT})."
    yield from version_warnings("SGLang", serving, "sglang")
    yield from passed_warnings(SGLANG, serving)
    cases = [case_of(serving, name) for name in topology.roles]
    for case in cases:
        if case.wide_ep and not (limits.takes_deepep(case) or case.names(*limits.KERNEL_FLAGS)):
            yield (
                f"With ep={case.role.ep}, {case.name} gathers every token on every GPU, which is SGLang's default. "
                f"Choose all-to-all kernels with topology.{case.name}.args.moe-a2a-backend."
            )
    if not topology.disaggregated:
        return
    unequal = topology.prefill.tp != topology.decode.tp and not serving.model.shape.kv_lora_rank
    if unequal and not limits.stages(cases[0]):
        yield f"With unequal tp and no {STAGING}, SGLang sends KV slowly, in a piece for each token and head."
    if cases[0].transfers_in_a_rack and serving.engine.transfer == "nixl":
        yield "SGLang's guide moves KV over NVLink between nodes only with Mooncake. Try engine.transfer=mooncake."
    if topology.prefill.pp > 1 and version < OLDEST:
        yield f"In SGLang {serving.version('sglang')}, prefill's pipeline stages may disagree on a failed transfer."


def transfer_problems(serving: Serving) -> Iterator[Problem]:
    """SGLang finds these out at the first request, or never."""
    prefill, decode = serving.topology.prefill, serving.topology.decode
    # A size that only one role names may be the one that the other's attention back end chooses.
    if prefill.block_size and decode.block_size and prefill.block_size != decode.block_size:
        cause = f"prefill's page size is {prefill.block_size} and decode's {decode.block_size}; they must be equal."
        yield Problem("topology.decode.block_size", cause, "give both roles the same block_size.")
    if not serving.model.shape.kv_lora_rank:  # every rank holds the whole of an MLA cache
        yield from tp_ratio_problems("SGLang", serving.topology)
    if decode.pp not in (1, prefill.pp):
        cause = f"prefill has pp={prefill.pp} and decode pp={decode.pp}; decode's must be 1 or the same."
        yield Problem("topology.decode.pp", cause, f"set it to {' or '.join(map(str, sorted({1, prefill.pp})))}.")
    transfer = {"disaggregation-transfer-backend": serving.engine.transfer}
    givens = (transfer | SGLANG.given(role.args) for role in (prefill, decode))
    sent, read = (given | cache_formats(given, serving.model) for given in givens)
    if str(read.get("attn-cp-size", 1)) != "1":
        sizes = f"prefill has attn-cp-size {sent.get('attn-cp-size', 1)} and decode {read['attn-cp-size']}"
        yield Problem("topology.decode.args", f"{sizes}; decode's must be 1.", "remove it from decode.")
    yield from unequal_problems((*transfer, "dtype", "kv-cache-dtype", *SHARED_ARGS), sent, read)


def _install_problems(serving: Serving, install: Install) -> Iterator[Problem]:
    if "sglang" not in install.versions:
        fix = f"pip install {REQUIREMENT}, or set engine.python to an interpreter that has it."
        yield Problem("engine.python", f"SGLang is not installed for {install.python}.", fix)
    elif serving.topology.disaggregated and serving.engine.transfer in TRANSFERS:
        module, package = TRANSFERS[serving.engine.transfer]
        if module not in install.versions:
            cause = f"{module}, which moves the KV cache and does not come with SGLang, is not installed there."
            yield Problem("engine.python", cause, f"{install.python} -m pip install {package}")


def _role_problems(case: Case) -> Iterator[Problem]:
    serving, role, key = case.serving, case.role, f"topology.{case.name}"
    if (serving.watched_env(role).get("SGLANG_RUST_SERVER") or "0").lower() not in ("0", "false", "no", "n"):
        cause = "that server uses other ports than those that pdrun reserves."
        yield Problem("SGLANG_RUST_SERVER", cause, "unset it.", forceable=True)
    if (group := count(case.given.get("tp-size", 0))) and group != role.tp * ranks(case):
        cause = f"--tp-size {group} does not say whether it holds the dp={role.dp} ranks of this dense model."
        yield Problem(f"{key}.args", cause, f"add dp-size={role.dp}, and enable-dp-attention=true if it holds them.")
    if role.dp > ranks(case) and case.spans_nodes:
        sizes = f"{role.gpus_per_worker} GPUs, of {serving.hardware.node_size}"
        cause = f"without attention DP, SGLang keeps a worker's replicas on one node: {sizes}."
        yield Problem(f"{key}.dp", cause, f"use {key}.workers={role.workers * role.dp} with dp=1.")
    tokens, page = role.max_num_batched_tokens, role.block_size
    if tokens and page and tokens % page and case.name != "decode" and "chunked_prefill" not in case.said:
        cause = f"SGLang chunks prompts by whole pages, and {tokens:,} is no multiple of block_size={page}."
        yield Problem(f"{key}.max_num_batched_tokens", cause, f"use {tokens - tokens % page + page}.", forceable=True)
    yield from _expert_width_problems(case)
    yield from _graph_memory_problems(case)


def _expert_width_problems(case: Case) -> Iterator[Problem]:
    model, role = case.serving.model, case.role
    block, width, group = model.fp8_block, model.shape.expert_intermediate, role.tp * ranks(case)
    exempt = "SGLANG_SHARED_EXPERT_TP1" in role.env or "moe-dp-size" in case.given
    if not (block and model.shape.experts) or exempt or width % (block * max(1, group // role.ep)) == 0:
        return
    splits = (ep for ep in range(1, group + 1) if group % ep == 0 and model.shape.experts % ep == 0)
    works = next((ep for ep in splits if width % (block * group // ep) == 0), None)
    cause = (
        f"SGLang cannot split experts {width:,} wide over {group // role.ep} GPUs: "
        f"each part must be a multiple of the checkpoint's FP8 blocks of {block}."
    )
    fix = f"set topology.{case.name}.ep={works}." if works else "use another tp."
    yield Problem(f"topology.{case.name}.ep", cause, fix, forceable=True)


def _graph_memory_problems(case: Case) -> Iterator[Problem]:
    """Under attention DP, graphs take far more than the estimate for any engine allows."""
    role = case.role
    if not case.on_gpus or ranks(case) == 1 or role.static_memory_fraction or not case.serving.model.known:
        return
    fractions = [limits.fraction_within(case, memory_fraction(role))]
    fractions += [] if role.gpu_memory_utilization else [limits.own_fraction(case)]
    if limits.holds_a_request(case, memory_fraction(role)) and not limits.holds_a_request(case, max(fractions)):
        batch = f"{limits.graph_batch(case)} requests on each of {ranks(case)} DP ranks"
        cause = f"CUDA graphs for {batch} would leave no room for the weights and a request's KV."
        fix = f"lower topology.{case.name}.max_num_seqs."
        if case.name != "prefill" and case.has_graphs:
            yield Problem(f"topology.{case.name}.max_num_seqs", cause, fix, forceable=True)
