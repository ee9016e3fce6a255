"""A config.json's values, under whichever names and nesting its publisher chose."""

from typing import Any

_LANGUAGE_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")
_SECTIONS = ("attn_config", "ffn_config", "sparse_attention_config")
# A config may leave out what its class in transformers has as a default.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"tie_word_embeddings": True, "head_dim": 256},
    "gemma2": {"tie_word_embeddings": True, "head_dim": 256, "sliding_window_pattern": 2},
    "gemma3": {
        "tie_word_embeddings": True,
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
    },
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True},
    "gpt_bigcode": {"tie_word_embeddings": True},
    "opt": {"tie_word_embeddings": True},
    "starcoder2": {"tie_word_embeddings": True},
}


class Values:
    """A value of the wrong type counts as absent."""

    def __init__(self, values: Any) -> None:
        self._values: dict[str, Any] = values if isinstance(values, dict) else {}

    @classmethod
    def of_language_model(cls, config: dict[str, Any]) -> "Values":
        values = dict(config)
        for key in (*_LANGUAGE_MODEL, *_SECTIONS):
            if isinstance(nested := values.get(key), dict):
                values |= {name: value for name, value in nested.items() if value not in (None, "")}
        return cls(_DEFAULTS.get(cls(values).text("model_type").removesuffix("_text"), {}) | values)

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def real(self, *keys: str) -> float:
        """The first that is a positive number, or 0."""
        numbers = map(self.get, keys)
        return next((number for number in numbers if type(number) in (int, float) and 0 < number < 2**53), 0)

    def number(self, *keys: str) -> int:
        return int(self.real(*keys))

    def text(self, *keys: str) -> str:
        return next((text.lower() for text in map(self.get, keys) if isinstance(text, str) and text), "")

    def items(self, *keys: str) -> list[Any]:
        return next((items for items in map(self.get, keys) if isinstance(items, list) and items), [])

    def section(self, *keys: str) -> "Values":
        return Values(next((found for found in map(self.get, keys) if isinstance(found, dict) and found), None))

    def sections(self) -> dict[str, "Values"]:
        return {name: Values(value) for name, value in self._values.items()}

    def __bool__(self) -> bool:
        return bool(self._values)
