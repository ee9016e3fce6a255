"""The number formats in which a checkpoint stores each part of its layers, and its KV cache."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from engines.hf_config.layers import read_layers
from engines.hf_config.values import Values
from engines.model import UNKNOWN_FORMAT, Stored

ATTENTION, MLP, EXPERTS = PARTS = ("attention", "mlp", "experts")
_MINOR = r"norm|index|router|gate\W*$|bias|conv|vis(ion|ual)|audio|mtp|projector|embed|(kv_[ab]|q_a|in_proj_[ab]+$)"
_MODULES = {
    ATTENTION: r"attn|attention|(q|k|v|o|in|out)_proj",
    EXPERTS: r"(?<!shared_)experts",
    MLP: r"mlp|ffn|feed_forward|shared_expert|(up|down)_proj",
}


def read_weight_format(config: dict[str, Any]) -> str:
    """That of most of the weights."""
    return read_storage(config)[0]


def read_storage(config: dict[str, Any]) -> tuple[str, Stored]:
    """The format of most of the weights, and what else the config says of them."""
    values = Values.of_language_model(config)
    own, side = values.section("quantization_config", "compression_config"), values.section("quantization")
    quantization = own or side  # the second is ModelOpt's hf_quant_config.json
    formats = _formats(quantization, read_layers(values).count) if quantization else dict.fromkeys(PARTS, "bf16")
    if "fp4" in values.text("expert_dtype") and formats[EXPERTS] != "nvfp4":
        formats[EXPERTS] = "mxfp4"
    has_experts = values.number("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts") > 1
    ranked = (EXPERTS, MLP, ATTENTION) if has_experts else (MLP, ATTENTION)
    block = quantization.items("weight_block_size") or [
        size for group in _groups(quantization) for size in group.section("weights").items("block_structure")
    ]
    return next((formats[part] for part in ranked if formats[part] != "bf16"), "bf16"), Stored(
        attention=formats[ATTENTION],
        mlp=formats[MLP],
        kv_dtype=_kv_dtype(own) or _kv_dtype(side),
        block=block[0] if block and type(block[0]) is int and block[0] > 1 else None,
    )


def _formats(quantization: Values, layers: int) -> dict[str, str]:
    listed: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    for module, name in _listed_modules(quantization):
        listed[_part(module)][name] += 1
    groups = _groups(quantization)
    general = [group for group in groups if not any(_part(str(target)) for target in group.items("targets"))]
    if any(part in listed for part in PARTS) and (quantization.section("quantized_layers") or not general):
        rest = "fp8" if quantization.text("quant_method") == "fp8" else "bf16"
        return {part: listed[part].most_common(1)[0][0] if part in listed else rest for part in PARTS}
    usual = _format(quantization, general[0] if general else quantization.section("global_quant_config"))
    formats = {part: listed[part].most_common(1)[0][0] if part in listed else usual for part in PARTS}
    return formats | dict.fromkeys(_skipped_parts(quantization, layers), "bf16")


def _groups(quantization: Values) -> list[Values]:
    return [group for group in quantization.section("config_groups").sections().values() if group.section("weights")]


def _listed_modules(quantization: Values) -> Iterator[tuple[str, str]]:
    """Each with its format, as ModelOpt and compressed-tensors list them."""
    for module, scheme in quantization.section("quantized_layers").sections().items():
        yield module, _format(scheme, Values(None))
    for group in _groups(quantization):
        yield from ((str(target), _format(Values(None), group)) for target in group.items("targets"))


def _skipped_parts(quantization: Values, layers: int) -> Iterator[str]:
    """A module that is skipped in only a few layers does not count."""
    names = (
        "ignore",
        "exclude_modules",
        "modules_to_not_convert",
        "ignored_layers",
        "exclude",
        "llm_int8_skip_modules",
    )
    skipped: defaultdict[str | None, set[int]] = defaultdict(set)
    for module in map(str, quantization.items(*names)):
        layer = re.search(r"\.([0-9]{1,5})\.", module)
        skipped[_part(module)] |= {int(layer[1])} if layer else set(range(max(1, min(layers, 1000))))
    yield from (part for part in (ATTENTION, MLP) if len(skipped[part]) > min(layers, 1000) / 2)


def _part(module: str) -> str | None:
    if re.search(_MINOR, module):
        return None
    return next((part for part, pattern in _MODULES.items() if re.search(pattern, module)), None)


def _format(method: Values, group: Values) -> str:
    weights = group.section("weights", "weight") or method
    words = " ".join(
        [method.text("quant_algo"), method.text("quant_method"), group.text("format"), weights.text("dtype")]
    )
    bits = 4 if weights.get("load_in_4bit") else 8 if weights.get("load_in_8bit") else 0
    bits = weights.number("num_bits", "bits", "w_bit", "weight_bits") or bits
    if re.search("w4a?fp8|w4a8_awq|int4", words):  # the 8 is the activations'
        return "int4"
    if named := next((name for name in ("nvfp4", "mxfp4", "mxfp8", "fp8", "int8") if name in words), None):
        return named
    if "fp4" in words or (weights.text("type") == "float" and bits == 4):
        return "mxfp4" if weights.number("group_size") == 32 else "nvfp4"
    if bits == 8:
        floats = "mxfp8" if weights.number("group_size") == 32 else "fp8"
        return floats if weights.text("type") == "float" else "int8"
    return "int4" if bits == 4 or (not bits and re.search("awq|w4a16", words)) else UNKNOWN_FORMAT


def _kv_dtype(quantization: Values) -> str | None:
    scheme = quantization.section("kv_cache_scheme")
    if scheme.text("type") == "float":
        return {8: "fp8", 4: "nvfp4"}.get(scheme.number("num_bits"))
    name = quantization.text("kv_cache_quant_algo", "kv_cache_scheme")
    return name if name in ("fp8", "nvfp4") else None
