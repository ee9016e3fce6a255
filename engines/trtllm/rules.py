"""What TensorRT-LLM cannot serve, where its prefill and decode workers must match, and what its log says."""

from collections.abc import Iterator

from engines.adapter import Serving, Symptom
from engines.flags.dialect import lookup
from engines.problems import Problem, suggest
from engines.rules import tp_ratio_problems, transfer_choice_problems
from engines.topology import Role
from engines.trtllm.dialect import DECODING_TYPES, TRTLLM, transceiver
from engines.trtllm.worker import KV_DTYPES, TRANSFERS

NAME = "TensorRT-LLM"
DEFAULT_BLOCK = 32
SYMPTOMS = (
    Symptom(
        "cache_transceiver is disabled|Disaggregated serving is not enabled",
        "give both roles a cache_transceiver_config.backend, or remove that setting from their args.",
    ),
    Symptom(
        "Extra inputs are not permitted|got invalid argument",
        "correct the role's args: this release of TensorRT-LLM has no such setting.",
    ),
    Symptom(
        "Unrecognized argument|error: (unrecognized arguments|argument )",
        "correct the role's args: a name with dashes is a flag of dynamo.trtllm, and one with underscores a setting.",
    ),
    Symptom(
        "CUDA out of memory|CUDA runtime error in cudaMalloc|insufficient GPU memory",
        "lower the role's free_memory_fraction, max_num_seqs or max_num_batched_tokens, or raise its tp.",
    ),
    Symptom("should not exceed max_num_tokens", "raise the role's max_num_batched_tokens, or use chunked_prefill."),
    Symptom("numactl: (command )?not found|No such file.*numactl", "install numactl, or set args.numactl=null."),
)


def worker_problems(serving: Serving) -> Iterator[Problem]:
    model, asked = serving.model, serving.model.speculative
    if serving.hardware.is_cpu:
        yield Problem("hardware", f"{NAME} runs only on NVIDIA's GPUs.", "use engine=vllm on a CPU.")
    yield from transfer_choice_problems(NAME, serving, TRANSFERS)
    if model.quantised_on_load:
        cause = f"{model.name} has no {model.quantization} checkpoint, and {NAME} quantises nothing on load."
        yield Problem("model.quantization", cause, f"set model.path to a checkpoint in {model.quantization}.")
    if model.kv_dtype not in ("auto", *KV_DTYPES, "bfloat16" if model.dtype == "auto" else model.dtype):
        cause = f"{NAME} keeps KV in the model's own dtype, or in fp8 or nvfp4, and not in {model.kv_dtype}."
        yield Problem("model.kv_dtype", cause, "use auto, fp8 or nvfp4.")
    if asked.method and asked.method not in DECODING_TYPES:
        fix = f"{suggest(asked.method, DECODING_TYPES)} For another, give the roles' args.speculative_config."
        yield Problem("model.speculative.method", f"pdrun cannot set {asked.method} up for {NAME}.", fix)
    elif asked.method in ("eagle3", "draft_model") and not asked.draft:
        yield Problem("model.speculative.draft", f"{asked.method} needs a draft model.", "give its hub id or folder.")
    for name, role in serving.topology.roles.items():
        yield from _role_problems(serving, name, role)


def _role_problems(serving: Serving, name: str, role: Role) -> Iterator[Problem]:
    key, given, ranks = f"topology.{name}", TRTLLM.given(role.args), role.tp * role.dp
    if role.tp > 1 and role.dp > 1:
        cause = f"{NAME}'s attention DP covers all of a worker's ranks, so tp={role.tp} cannot go with dp={role.dp}."
        yield Problem(f"{key}.dp", cause, f"use dp={ranks} with tp=1, or tp={ranks} with dp=1.")
    if ranks % role.ep:
        cause = f"{NAME} splits each expert over tp x dp / ep ranks, and {role.ep} does not divide {ranks}."
        yield Problem(f"{key}.ep", cause, f"use {ranks}, or a number that divides it.")
    if name != "agg" and given.get("cache_transceiver_config", {}) is None:
        cause = "with no cache_transceiver_config, a worker looks healthy and refuses every request."
        yield Problem(f"{key}.args", cause, "remove the null, and engine.transfer chooses the back end.")


def transfer_problems(serving: Serving) -> Iterator[Problem]:
    """The engine finds these out at the first request. The rest of the transceivers' settings may differ."""
    topology = serving.topology
    sent, received = (_layout(serving, role) for role in (topology.prefill, topology.decode))
    for name, value in sent.items():
        if value != received[name]:
            cause = f"prefill's {name} is {value} and decode's {received[name]}; {NAME} needs them equal."
            yield Problem("topology.decode.args", cause, "give both roles the same one.")
    if not serving.model.shape.kv_lora_rank:  # every rank holds the whole of an MLA cache
        yield from tp_ratio_problems(NAME, topology)


def _layout(serving: Serving, role: Role) -> dict[str, object]:
    given = TRTLLM.given(role.args)
    backend = transceiver(given) or serving.engine.transfer
    return {
        "cache_transceiver_config.backend": "nixl" if backend == "default" else backend,
        "kv_cache_config.dtype": lookup(given, "kv_cache_config.dtype")
        or KV_DTYPES.get(serving.model.kv_dtype, "auto"),
        "kv_cache_config.tokens_per_block": role.block_size or DEFAULT_BLOCK,
    }
