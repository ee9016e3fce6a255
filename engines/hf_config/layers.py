"""Which layers of a model have which kind of attention, and which have experts."""

import re
from collections import Counter
from dataclasses import dataclass

from engines.hf_config.values import Values
from engines.shape import MAX_LAYERS

FULL, WINDOW, LINEAR, NONE, UNKNOWN = "full", "window", "linear", "none", "unknown"
_LETTERS = {"m": "mamba", "*": "attention", "e": "moe", "-": "mlp"}
_KINDS = {
    WINDOW: "sliding|window|swa|local",
    LINEAR: "linear|mamba|ssm|recurrent|conv|kda|delta|lightning|hybrid",
    NONE: "^(moe|mlp|ffn)$",
    FULL: "^(full|global|chunked|attention$|attn$|mla$)|sparse|compressed|indexed",
}


@dataclass(frozen=True)
class Layers:
    count: int
    attention: Counter[str]
    """How many have each kind."""
    with_experts: int
    """If the model has any."""
    without_mlp: int


def read_layers(values: Values) -> Layers:
    names = [str(name).lower() for name in values.items("layer_types", "layers_block_type", "attention_types")]
    names = [_LETTERS.get(letter, letter) for letter in values.text("hybrid_override_pattern")] or names
    blocks = [Values(block) for block in values.items("block_configs")]
    count = values.number("num_hidden_layers", "n_layer", "n_layers", "num_layers") or len(names or blocks)
    names, indices = names[:count], range(min(count, MAX_LAYERS))
    if NONE in map(_kind, names):  # each layer is one block: attention, a recurrence or an MLP
        kinds = Counter(map(_kind, names))
        return Layers(count, kinds, names.count("moe"), len(names) - kinds[NONE])
    if blocks and any(block.section("attention") for block in blocks):  # an architecture search chose each layer
        kinds = Counter(NONE if is_skipped(block.section("attention")) else FULL for block in blocks)
        return Layers(count, kinds, count, sum(is_skipped(block.section("ffn")) for block in blocks))
    kinds = Counter(map(_kind, names) if names else (_attention_at(index, values) for index in indices))
    return Layers(count, kinds, sum(_has_experts(index, values) for index in indices), 0)


def is_skipped(block: Values) -> bool:
    return bool(block.get("no_op") or block.get("replace_with_linear"))


def _kind(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), UNKNOWN)


def _attention_at(index: int, values: Values) -> str:
    if pattern := values.items("hybrid_layer_pattern"):
        return WINDOW if pattern[index % len(pattern)] else FULL
    if pattern := values.items("attn_type_list"):
        return FULL if pattern[index % len(pattern)] else LINEAR
    if full := values.section("linear_attn_config").items("full_attn_layers"):
        return FULL if index + 1 in full else LINEAR
    if full := values.items("attn_layer_indices", "full_attn_idxs", "full_attention_layers"):
        return FULL if index in full else LINEAR
    if period := values.number("attn_layer_period"):
        return FULL if index % period == values.number("attn_layer_offset") else LINEAR
    if period := values.number("full_attention_interval", "layer_group_size"):
        return LINEAR if (index + 1) % period else FULL
    if letters := values.text("sliding_window_pattern"):  # such as LLLG
        return WINDOW if letters[index % len(letters)] == "l" else FULL
    if period := values.number("sliding_window_pattern", "global_attn_every_n_layers"):
        return WINDOW if (index + 1) % period else FULL
    return FULL


def _has_experts(index: int, values: Values) -> bool:
    if pattern := values.items("mlp_layer_types", "moe_layer_freq"):
        return pattern[index % len(pattern)] not in (0, "dense")
    listed = values.items("moe_layers") or list(map(int, re.findall(r"[0-9]{1,9}", values.text("moe_layers_enum"))))
    if listed:
        return index in listed
    leading = values.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "n_dense_layers")
    if index < leading or index in values.items("mlp_only_layers"):
        return False
    if period := values.number("expert_layer_period"):
        return index % period == values.number("expert_layer_offset")
    if period := values.number("moe_layer_freq"):
        return index % period == 0
    return (index + 1) % (
        values.number("interleave_moe_layer_step", "decoder_sparse_step", "moe_layer_interval") or 1
    ) == 0
