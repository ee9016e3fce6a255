"""To and from the files that describe a Hugging Face checkpoint."""

from typing import Any

from engines.model import Shape
from engines.words import WORDS


def read_shape(config: dict[str, Any]) -> Shape:
    """What a config.json does not give is left at 0, for Shape.missing to name."""
    nested = config.get("text_config")  # multimodal models keep the language model here
    values = {**config, **nested} if isinstance(nested, dict) else config

    def first(*keys: str) -> int:
        numbers = (values.get(key) for key in keys)
        return next((int(number) for number in numbers if isinstance(number, int | float) and 0 < number < 2**53), 0)

    hidden, heads = first("hidden_size", "n_embd", "d_model"), first("num_attention_heads", "n_head")
    width = first("intermediate_size", "n_inner", "ffn_dim", "moe_intermediate_size")
    experts = first("n_routed_experts", "num_local_experts", "num_experts")
    expert_width = (first("moe_intermediate_size") or width) if experts else 0
    kinds = listed if isinstance(listed := values.get("layer_types"), list) else []
    window_layers = kinds.count("sliding_attention") if first("sliding_window") else 0
    return Shape(
        family=str(config.get("model_type") or "") or None,
        layers=first("num_hidden_layers", "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=first("num_key_value_heads") or heads,
        head_dim=first("qk_nope_head_dim", "head_dim") or (hidden // heads if heads else 0),
        intermediate=width or 4 * hidden,
        vocab=first("vocab_size"),
        context=_scaled_context(first("max_position_embeddings", "n_positions", "seq_length"), values),
        tied_embeddings=bool(values.get("tie_word_embeddings", "n_embd" in values)),
        gated_mlp=bool(first("intermediate_size", "moe_intermediate_size")),
        experts=experts,
        experts_per_token=first("num_experts_per_tok", "experts_per_token"),
        shared_experts=first("n_shared_experts") or first("shared_expert_intermediate_size") // max(1, expert_width),
        expert_intermediate=expert_width,
        dense_layers=first("first_k_dense_replace"),
        kv_lora_rank=first("kv_lora_rank"),
        q_lora_rank=first("q_lora_rank"),
        rope_dim=first("qk_rope_head_dim"),
        value_dim=first("v_head_dim") if first("v_head_dim") != first("qk_nope_head_dim") else 0,
        sparse_tokens=first("index_topk"),
        window_layers=window_layers,
        window=first("sliding_window") if window_layers else 0,
        linear_layers=kinds.count("linear_attention"),
        linear_key_heads=first("linear_num_key_heads"),
        linear_value_heads=first("linear_num_value_heads"),
        linear_head_dim=first("linear_value_head_dim"),
    )


def _scaled_context(positions: int, values: dict[str, Any]) -> int:
    """YaRN extends the context beyond max_position_embeddings, which may or may not include it."""
    rope = values.get("rope_scaling") or values.get("rope_parameters")
    if isinstance(rope, dict) and "yarn" in (rope.get("rope_type"), rope.get("type")):
        original, factor = rope.get("original_max_position_embeddings", positions), rope.get("factor")
        if isinstance(original, int) and isinstance(factor, int | float):
            return max(positions, int(original * factor))
    return positions


def read_weight_format(config: dict[str, Any]) -> str:
    quantization = config.get("quantization_config") or config.get("quantization")
    if not isinstance(quantization, dict):
        return "bf16"
    method = f"{quantization.get('quant_method')} {quantization.get('quant_algo')}".lower()
    for name in ("nvfp4", "mxfp4", "fp8"):
        if name in method:
            return name
    groups = list((quantization.get("config_groups") or {}).values())  # compressed-tensors
    weights = next(
        (group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")), quantization
    )
    four_bits = weights.get("num_bits", weights.get("bits")) in (2, 3, 4) or weights.get("load_in_4bit")
    if weights.get("type") == "float":
        return "nvfp4" if four_bits else "fp8"
    return "int4" if four_bits else "int8"


def dummy_llama_files(shape: Shape) -> dict[str, dict[str, Any]]:
    """The config and a word-level tokenizer for a Llama of this shape, so that dummy weights need no hub access."""
    known = ["<unk>", "<s>", "</s>", *WORDS][: shape.vocab]
    vocabulary = [*known, *(f"t{index}" for index in range(len(known), shape.vocab))]
    return {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "hidden_act": "silu",
            "num_hidden_layers": shape.layers,
            "hidden_size": shape.hidden,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "intermediate_size": shape.intermediate,
            "vocab_size": shape.vocab,
            "max_position_embeddings": shape.context,
            "tie_word_embeddings": shape.tied_embeddings,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {
                "type": "WordLevel",
                "unk_token": "<unk>",
                "vocab": {word: index for index, word in enumerate(vocabulary)},
            },
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": "<unk>",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": "{% for message in messages %}<s> {{ message['content'] }} </s> {% endfor %}<s>",
        },
    }
