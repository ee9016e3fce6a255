"""A checkpoint with no weights, made from a shape."""

from typing import Any

from engines.model import Shape
from engines.words import WORDS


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
