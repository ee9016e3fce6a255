"""A model's shape, from its config.json."""

import math
import re
from collections.abc import Iterator
from typing import Any

from engines.hf_config.layers import LINEAR, NONE, UNKNOWN, WINDOW, Layers, is_skipped, read_layers
from engines.hf_config.values import Values
from engines.shape import MAX_CONTEXT, Shape

FAMILIES = frozenset(
    """
    cohere cohere2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 gemma gemma2 gemma3 gemma4 glm glm4 glm4_moe
    glm4_moe_lite glm4v_moe glm_moe_dsa gpt2 gpt_neox gpt_oss granite granitemoe kimi_k2 kimi_k25 kimi_k3 kimi_linear
    llama llama4 mimo mimo_v2_flash minimax_m2 minimax_m3 minimax_m3_vl ministral3 mistral mixtral nemotron-nas
    nemotron_h olmo olmo2 olmo3 olmoe opt phi phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5
    qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe seed_oss smollm3 starcoder2 step3p7
    """.split()  # noqa: SIM905
)
"""Those whose reading was compared with a published size, or with the model that transformers builds."""


def read_shape(config: dict[str, Any]) -> Shape:
    """What a config.json does not give is left at 0, for Shape.missing to name."""
    values = Values.of_language_model(config)
    layers = read_layers(values)
    shape = Shape(
        family=str(config.get("model_type") or "") or None,
        layers=layers.count,
        hidden=values.number("hidden_size", "n_embd", "d_model", "dim", "n_embed"),
        vocab=values.number("vocab_size", "padded_vocab_size"),
        context=_scaled_context(values),
        tied_embeddings=bool(values.get("tie_word_embeddings") or values.get("tie_embedding")),
        draft_layers=values.number("num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_transformer_layers"),
        encoder_params=sum(_encoder_params(values.section(key)) for key in ("vision_config", "audio_config")),
        layers_without_attention=layers.attention[NONE],
        layers_without_mlp=layers.without_mlp,
    )
    by_layer = values.number("hidden_size_per_layer_input") * values.number("vocab_size_per_layer_input")
    shape.encoder_params += shape.layers * by_layer
    _read_attention(shape, values, layers)
    _read_latent_attention(shape, values)
    _read_recurrence(shape, values, layers)
    _read_mlp(shape, values)
    _read_experts(shape, values, layers)
    return shape


def layout_doubts(config: dict[str, Any]) -> Iterator[str]:
    """Why the shape may be wrong."""
    values = Values.of_language_model(config)
    family = values.text("model_type")
    if not {family.removesuffix("_text"), Values(config).text("model_type")} & FAMILIES:
        yield f"pdrun does not know the architecture '{family[:80]}'" if family else "its config names no model_type"
    if unknown := read_layers(values).attention[UNKNOWN]:
        yield f"{unknown} of its layers are of an unknown kind, and are taken for full attention"


def _scaled_context(values: Values) -> int:
    """Rope scaling extends it beyond max_position_embeddings, which may or may not include YaRN's factor."""
    names = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "max_sequence_length")
    positions, rope = values.number(*names, "model_max_length"), values.section("rope_scaling", "rope_parameters")
    kind, factor = rope.text("rope_type", "type"), rope.real("factor") or 1
    if "yarn" in kind:
        positions = max(positions, int((rope.number("original_max_position_embeddings") or positions) * factor))
    elif kind in ("linear", "dynamic") and "gemma" not in values.text("model_type"):  # Gemma's length includes it
        positions = int(positions * factor)
    return min(positions, MAX_CONTEXT)


def _read_attention(shape: Shape, values: Values, layers: Layers) -> None:
    shape.heads = values.number("num_attention_heads", "n_head", "n_heads", "num_heads")
    groups = [Values(block).section("attention").number("n_heads_in_group") for block in values.items("block_configs")]
    names = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads", "num_attention_groups")
    ungrouped = 1 if values.get("multi_query") else shape.heads // min(filter(None, groups), default=1)
    kv_heads = values.number(*names, "multi_query_group_num") or ungrouped
    head_dim = values.number("qk_nope_head_dim", "head_dim", "kv_channels", "attention_head_dim")
    head_dim = head_dim or shape.hidden // max(1, shape.heads)
    unusual = values.section("per_layer_config").sections().values()  # Gemma's full layers, as transformers saves them
    full = next(iter(unusual), Values(None))
    shape.kv_heads = values.number("num_global_key_value_heads") or full.number("num_key_value_heads") or kv_heads
    shape.head_dim = values.number("global_head_dim") or full.number("head_dim") or head_dim
    shape.value_dim = values.number("v_head_dim") if values.number("v_head_dim") != shape.head_dim else 0
    shape.sparse_tokens = values.number("index_topk")
    shape.sparse_tokens += values.number("sparse_topk_blocks") * values.number("sparse_block_size")
    if layers.attention[WINDOW] and (window := values.number("sliding_window", "sliding_window_size", "window_size")):
        shape.window_layers, shape.window = layers.attention[WINDOW], window
        own = values.number("swa_num_key_value_heads") or kv_heads, values.number("swa_head_dim") or head_dim
        if own != (shape.kv_heads, shape.head_dim):
            shape.window_kv_heads, shape.window_head_dim = own
    if 0 < (shared := values.number("num_kv_shared_layers")) < shape.layers:  # they read an earlier layer's cache
        shape.kv_compression = shape.layers / (shape.layers - shared)
    shape.gated_attention = bool(values.get("attn_output_gate") or values.get("mla_use_output_gate"))
    shape.gated_attention |= bool(values.get("attention_output_gate") or values.number("linear_num_value_heads"))


def _read_latent_attention(shape: Shape, values: Values) -> None:
    shape.q_lora_rank, shape.rope_dim = values.number("q_lora_rank"), values.number("qk_rope_head_dim")
    shape.kv_lora_rank = values.number("kv_lora_rank")
    ratios = [ratio for ratio in values.items("compress_ratios")[: shape.layers] if type(ratio) is int and ratio > 0]
    if not ratios or shape.head_dim <= shape.rope_dim:
        return
    # DeepSeek-V4: one entry is both key and value, and stands for several tokens. Other layers keep only a window.
    entry, rank = shape.head_dim, values.number("o_lora_rank")
    shape.kv_lora_rank = shape.head_dim = entry - shape.rope_dim
    shape.value_dim, shape.kv_compression = entry, round(len(ratios) / sum(1 / ratio for ratio in ratios), 4)
    shape.window_layers, shape.window = shape.layers - len(ratios), values.number("sliding_window")
    output = rank * (shape.heads * entry + values.number("o_groups") * shape.hidden)
    shape.attention_params = (
        shape.q_lora_rank * (shape.hidden + shape.heads * entry) + 3 * shape.hidden * entry + output
    )


def _read_recurrence(shape: Shape, values: Values, layers: Layers) -> None:
    if not layers.attention[LINEAR]:
        return
    shape.linear_layers, delta = layers.attention[LINEAR], values.section("linear_attn_config")
    if state := values.number("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size"):  # Mamba
        heads, size = values.number("mamba_num_heads", "mamba_n_heads"), values.number("mamba_head_dim", "mamba_d_head")
        width = heads * size or int(shape.hidden * (values.real("mamba_expand", "expand") or 2))
        shape.linear_value_heads = heads or 1
        shape.linear_key_heads = values.number("n_groups", "mamba_n_groups", "mamba_num_groups") or 1
        shape.linear_head_dim, shape.linear_key_dim = width // shape.linear_value_heads, state
    else:
        heads = delta.number("num_heads") or shape.heads
        shape.linear_key_heads = values.number("linear_num_key_heads") or heads
        shape.linear_value_heads = values.number("linear_num_value_heads") or heads
        shape.linear_head_dim = values.number("linear_value_head_dim") or delta.number("head_dim") or shape.head_dim
        key_dim = values.number("linear_key_head_dim")
        shape.linear_key_dim = key_dim if key_dim != shape.linear_head_dim else 0


def _read_mlp(shape: Shape, values: Values) -> None:
    dense = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "ffn_hidden_size")
    width = values.number(*dense, "n_inner", "ffn_dim", "hidden_dim", "moe_intermediate_size")
    searched = [Values(block).section("ffn") for block in values.items("block_configs")]
    if factors := [ffn.real("ffn_mult") for ffn in searched if ffn.real("ffn_mult") and not is_skipped(ffn)]:
        widths = [256 * math.ceil(2 * factor * shape.hidden / 3 / 256) for factor in factors]
        width = sum(widths) // len(widths)
    shape.intermediate = width or 4 * shape.hidden
    activation = values.text("mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function", "activation")
    plain = re.search("[grx]i?elu", activation) if activation else not width
    shape.gated_mlp = not plain or "gemma" in values.text("model_type")  # Gemma gates its GELU


def _read_experts(shape: Shape, values: Values, layers: Layers) -> None:
    experts = values.number("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
    if experts < 2 or not layers.with_experts:
        return
    chosen = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "experts_top_k")
    shape.experts = experts
    shape.experts_per_token = values.number(*chosen, "moe_top_k", "moe_topk", "moe_k", "num_selected_experts")
    widths = ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size")
    shape.expert_intermediate = values.number(*widths, "intermediate_size") or shape.intermediate
    shape.expert_hidden = values.number("moe_latent_size", "routed_expert_hidden_size")
    shape.dense_layers = shape.layers - layers.without_mlp - layers.with_experts
    shared = ("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size")
    width = values.number(*shared, "share_expert_dim")
    width = width or (shape.intermediate if values.get("enable_moe_block") else 0)  # Gemma's MLP runs beside them
    count = values.number("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
    count = count or int(values.get("interleave_moe_layer_step") is not None)  # Llama 4 has one, and does not say so
    shape.shared_experts = max(1, round(width / shape.expert_intermediate)) if width else count


def _encoder_params(encoder: Values) -> int:
    width = encoder.number("embed_dim", "hidden_size", "vt_hidden_size", "d_model", "width")
    mlp = encoder.number("intermediate_size", "vt_intermediate_size", "encoder_ffn_dim") or 4 * width
    depth = encoder.number("depth", "num_hidden_layers", "vt_num_hidden_layers", "encoder_layers", "layers")
    return depth * (4 * width**2 + 2 * width * mlp)
