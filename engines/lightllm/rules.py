"""What LightLLM cannot serve, and where its prefill and decode must match."""

from collections.abc import Iterator

from engines.adapter import Install, Serving
from engines.checkpoints import block_fp8_problems
from engines.flags import Flags, managed_flag_problems, passed_flags, release
from engines.hardware import GIB
from engines.lightllm.flags import (
    CHECKED,
    DEFAULT_FRACTION,
    FP8_KV,
    LIGHTLLM,
    MTP_MODES,
    QUANTISED_ON_LOAD,
    is_old,
    role_flags,
    version,
)
from engines.memory import RUNTIME_BYTES
from engines.problems import Problem
from engines.proxy.launch import proxy_problems
from engines.rules import draft_problems, passed_problems, unequal_problems, version_warnings
from engines.topology import Role

OLDEST = (1, 1)
MPS_CONTROL = "nvidia-cuda-mps-control"
TRANSFER_PACKAGES = {"nccl": "cupy", "nixl": "nixl"}
CHECKPOINT_FORMATS = ("bf16", "fp8", "int4", "mxfp4")
CALIBRATION = "kv_quant_calibration_config_path"
KV_MARGIN_TOKENS = 36
"""LightLLM cuts a request short that comes nearer than this to filling the KV cache."""
TRANSFER_DEFAULTS = {"pd_kv_page_size": 1024, "pd_kv_page_num": 16, "llm_kv_type": "None"}


def setting_problems(serving: Serving) -> Iterator[Problem]:
    if serving.hardware.is_cpu:
        yield Problem("hardware", "LightLLM does not run on a CPU.", "use GPUs, or engine=vllm or engine=sim.")
    if serving.install:
        yield from _install_problems(serving, serving.install)
    yield from _router_problems(serving)
    yield from _model_problems(serving)
    yield from passed_problems(LIGHTLLM, serving, "gpu_memory_utilization")
    yield from draft_problems(LIGHTLLM, serving, MTP_MODES)
    for name, role in serving.topology.roles.items():
        yield from _worker_problems(serving, name, role)


def transfer_problems(serving: Serving) -> Iterator[Problem]:
    prefill, decode = serving.topology.prefill, serving.topology.decode
    if is_old(serving) and prefill.tp != decode.tp:
        cause = (
            f"prefill has tp={prefill.tp} and decode tp={decode.tp}; "
            f"LightLLM {version(serving)} cannot move KV between them, and ends with `kv move time out`."
        )
        yield Problem("topology.decode.tp", cause, "make them equal, or use LightLLM 1.2 or later.")
    sent, read = _transfer_flags(serving, prefill), _transfer_flags(serving, decode)
    yield from unequal_problems(("llm_kv_type", "pd_kv_page_size", "pd_trans_mode", "data_type"), sent, read)
    if (own := prefill.max_len or serving.model.context_len) != serving.model.context_len:
        cause = f"prefill's context is {own:,} and decode's {serving.model.context_len:,}; its master wants them equal."
        yield Problem("topology.prefill.max_len", cause, "set model.max_len alone.")
    if str(read["llm_kv_type"]).startswith("int"):
        cause = f"LightLLM does not transfer the scales of an {read['llm_kv_type']} cache."
        yield Problem("topology.decode.args", cause, "remove llm_kv_type, or use an aggregated topology.")


def setting_warnings(serving: Serving) -> Iterator[str]:
    yield from version_warnings("LightLLM", serving, "lightllm")
    if is_old(serving):
        yield (
            f"LightLLM {version(serving)} picks some ports itself, does not count its workers and gives no proof of "
            "transfer. pdrun is made for 1.2."
        )
    elif release(version(serving)) > CHECKED:
        yield f"LightLLM {version(serving)} is newer than the 1.2 that pdrun's flags were checked against."
    elif release(version(serving), 3) == (*CHECKED, 0) and serving.topology.disaggregated:
        yield (
            "The release of LightLLM 1.2.0 can lose its master's connections under load. "
            "A later commit of its main branch, with pull request 1463, has the fix."
        )


def _transfer_flags(serving: Serving, role: Role) -> Flags:
    flags = role_flags(serving, role, 1) | LIGHTLLM.given(role.args)
    defaults = TRANSFER_DEFAULTS | {"pd_trans_mode": serving.engine.transfer, "data_type": None}
    return {name: flags.get(name) or default for name, default in defaults.items()}


def _install_problems(serving: Serving, install: Install) -> Iterator[Problem]:
    settings = serving.engine
    fix = "install 1.2 from github.com/ModelTC/LightLLM, or use its makers' image, and set engine.python."
    if "lightllm" not in install.versions:
        yield Problem("engine.python", f"LightLLM is not installed for {install.python}.", fix)
        return
    if () < release(version(serving)) < OLDEST:
        yield Problem("engine.python", f"LightLLM {version(serving)} is too old (so is the one on PyPI).", fix)
    wanted = TRANSFER_PACKAGES.get(settings.transfer or "") if serving.topology.disaggregated else None
    if wanted and is_old(serving) and wanted == "nixl":
        yield Problem("engine.transfer", f"pdrun cannot set up NIXL for LightLLM {version(serving)}.", fix)
    elif wanted and not is_old(serving) and wanted not in install.versions:
        cause = f"{wanted}, which LightLLM's {settings.transfer} transfer needs, is not installed for {install.python}."
        yield Problem("engine.python", cause, "install LightLLM's requirements.txt there.")
    if "hypercorn" not in install.programs:
        cause = f"hypercorn, which serves LightLLM's HTTP, is neither beside {install.python} nor on PATH."
        yield Problem("engine.python", cause, f"{install.python} -m pip install hypercorn")
    if settings.mps and MPS_CONTROL not in install.programs:
        yield Problem("engine.mps", f"{MPS_CONTROL} is not on PATH.", "add its folder to PATH, or remove engine.mps.")


def _router_problems(serving: Serving) -> Iterator[Problem]:
    settings = serving.engine
    if settings.transfer not in TRANSFER_PACKAGES:
        yield Problem("engine.transfer", f"LightLLM has no '{settings.transfer}' transfer.", "use nccl or nixl.")
    if serving.topology.disaggregated:
        yield from managed_flag_problems("engine.router_args", passed_flags(settings.router_args, "_"), LIGHTLLM.wiring)
        if settings.router == "builtin":
            yield Problem("engine.router", "LightLLM's prefill and decode obey only its master.", "remove it.")
    else:
        yield from proxy_problems(settings)
        if settings.router == "native":
            cause = "LightLLM has no router for aggregated workers."
            yield Problem("engine.router", cause, "remove it, and they get the built-in proxy.")


def _model_problems(serving: Serving) -> Iterator[Problem]:
    model = serving.model
    if model.dummy_weights:
        yield Problem("model.dummy_weights", "LightLLM cannot make up weights.", "remove it.")
    if model.quantization not in (QUANTISED_ON_LOAD if model.quantised_on_load else (None, *CHECKPOINT_FORMATS)):
        cause = f"LightLLM cannot load {model.name} as {model.quantization}."
        fix = "quantise a bf16 checkpoint to fp8 or int8, or take an AWQ one."
        yield Problem("model.quantization", cause, fix, forceable=True)
    yield from block_fp8_problems("LightLLM", model)
    by_flag = all("llm_kv_type" in LIGHTLLM.given(role.args) for role in serving.topology.roles.values())
    if not by_flag and model.kv_dtype not in ("auto", model.dtype, *(() if model.shape.kv_lora_rank else FP8_KV)):
        cause = f"LightLLM has no {model.kv_dtype} KV cache for {model.name} with model.dtype={model.dtype}."
        yield Problem("model.kv_dtype", cause, "remove it, and the cache follows model.dtype.")


def _worker_problems(serving: Serving, name: str, role: Role) -> Iterator[Problem]:
    key, model, passed = f"topology.{name}", serving.model, LIGHTLLM.given(role.args)
    if role.pp > 1:
        yield Problem(f"{key}.pp", f"LightLLM has no pipeline parallelism (pp={role.pp}).", "use tp in its place.")
    if role.dp > 1 and not model.shape.experts:
        cause = f"LightLLM's dp is for attention in models with experts, and {model.name} has none."
        yield Problem(f"{key}.dp", cause, "use more workers in its place.", forceable=True)
    yield from role.partial_ep_problems(key, "LightLLM")
    if model.shape.family == "llama" and role.tp > model.shape.kv_heads:
        cause = f"LightLLM cannot split the {model.shape.kv_heads} KV heads of {model.name} over tp={role.tp}."
        yield Problem(f"{key}.tp", cause, f"use at most {model.shape.kv_heads}.")
    if role.block_size not in (None, 1):
        cause = f"LightLLM's KV cache is kept by the token, not in blocks of {role.block_size}."
        yield Problem(f"{key}.block_size", cause, "remove it.")
    if model.kv_dtype in FP8_KV and not model.shape.kv_lora_rank and not passed.get(CALIBRATION):
        cause = "LightLLM's fp8 KV cache needs a file of scales for the model."
        yield Problem("model.kv_dtype", cause, f"give it as {key}.args.{CALIBRATION}, or remove model.kv_dtype.")
    if name == "decode" and passed.get("enable_cpu_cache"):
        yield Problem(f"{key}.args", "LightLLM refuses enable_cpu_cache on decode.", "give it to prefill only.")
    if name == "decode" and str(role.env.get("LIGHTLLM_LOG_LEVEL", "info")).lower() not in ("info", "debug"):
        cause = "LightLLM's only proof of a transfer is a line in decode's log, which this level would hide."
        yield Problem(f"{key}.env", cause, "set LIGHTLLM_LOG_LEVEL to info or debug.", forceable=True)
    yield from _memory_problems(serving, name, role)


def _memory_problems(serving: Serving, name: str, role: Role) -> Iterator[Problem]:
    key, model, memory_gib = f"topology.{name}", serving.model, serving.hardware.memory_gib
    least = max(model.context_len + KV_MARGIN_TOKENS, (role.max_num_batched_tokens or 0) + 1)
    if role.kv_tokens and role.kv_tokens < least:
        cause = f"LightLLM needs {least:,} tokens of KV, more than a batch or a request, not {role.kv_tokens:,}."
        yield Problem(f"{key}.kv_tokens", cause, "raise it, or lower model.max_len and max_num_batched_tokens.")
    if role.gpu_memory_utilization == 1:
        cause = "LightLLM's batches come out of the memory that this leaves."
        yield Problem(f"{key}.gpu_memory_utilization", cause, "use less than 1, such as 0.9.")
    elif name != "agg" and memory_gib and not role.kv_tokens and not is_old(serving):
        pages, size = (_transfer_flags(serving, role)[flag] for flag in ("pd_kv_page_num", "pd_kv_page_size"))
        if not (str(pages).isdigit() and str(size).isdigit()):
            cause = f"pd_kv_page_num and pd_kv_page_size must be whole numbers, not {pages} and {size}."
            yield Problem(f"{key}.args", cause, "give whole numbers, such as 16 and 1024.")
            return
        # Every GPU's buffer holds all KV heads, and is filled by a second process with a CUDA context of its own.
        needed_gib = (int(pages) * int(size) * model.kv_bytes_per_token(1) + RUNTIME_BYTES) / GIB
        fraction = role.gpu_memory_utilization or DEFAULT_FRACTION
        if (left_gib := (1 - fraction) * memory_gib) < needed_gib:
            cause = (
                f"LightLLM's transfer needs {needed_gib:.1f} GiB of each GPU outside the memory fraction, "
                f"and {fraction:g} leaves {left_gib:.1f} GiB."
            )
            fix = f"lower it, or lower {key}.args.pd_kv_page_num."
            yield Problem(f"{key}.gpu_memory_utilization", cause, fix, forceable=True)
