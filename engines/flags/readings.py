"""What the flags for a model mean, where engines agree on their values."""

from collections.abc import Iterator
from typing import Any

from engines.flags.dialect import Reading, count, switch
from engines.flags.read_back import EXTENDED_CONTEXT
from engines.hf_config import read_shape
from engines.model import DTYPE_BYTES, KV_BYTES, Model
from engines.topology import Role

_DTYPES = {"half": "float16", "bf16": "bfloat16", "fp16": "float16", "float": "float32", "fp32": "float32"}
_FORMATS = {"modelopt_fp8": "fp8", "modelopt_fp4": "nvfp4", "mxfp4": "mxfp4", "awq": "int4", "gptq": "int4"}


def dtype(value: Any) -> str | None:
    name = _DTYPES.get(str(value), str(value))
    return name if name in DTYPE_BYTES else None


def kv_dtype(value: Any) -> str | None:
    """An engine's own layout of FP8, such as fp8_ds_mla, is as large as the plain one."""
    name = _DTYPES.get(str(value), str(value))
    return name if name in (*KV_BYTES, "auto") else "fp8" if name.startswith("fp8") else None


def context(value: Any) -> int | None:
    return None if str(value) in ("auto", "-1") else count(value)


def model_readings(role: Role, model: Model, overrides: str, length: str, allows_longer: str) -> Iterator[Reading]:
    """overrides is the flag that changes config.json, length that of the context, and allows_longer a variable."""
    yield Reading(length, "max_len", context)
    yield Reading("dtype", "model.dtype", dtype)
    yield Reading("kv-cache-dtype", "model.kv_dtype", kv_dtype)
    yield Reading("quantization", "model.quantization", lambda value: _weight_format(model, str(value)))
    yield Reading("load-format", "model.dummy_weights", lambda value: value == "dummy")
    yield Reading("trust-remote-code", "model.trust_remote_code", switch)
    yield Reading("revision", "model.revision", str)
    yield Reading(overrides, EXTENDED_CONTEXT, _overridden_context)
    if str(role.env.get(allows_longer)).lower() in ("1", "true"):
        yield Reading(length, EXTENDED_CONTEXT, context)


def _weight_format(model: Model, method: str) -> str | None:
    """Most methods only name the loader of what the checkpoint holds, so they matter only in choosing a preset's."""
    stored = [name for name, path in model.checkpoints.items() if model.path in (None, path)]
    if method == "fp8":  # it also loads checkpoints whose experts are in an MX format
        return None if (model.quantization or next(iter(stored), "")).startswith("mx") else "fp8"
    named = _FORMATS.get(method.removesuffix("_marlin"))
    return named if model.quantization or named in stored else None


def _overridden_context(overrides: Any) -> int | None:
    if not isinstance(overrides, dict):
        raise ValueError("a map, or JSON text")
    return read_shape(overrides).context or None
