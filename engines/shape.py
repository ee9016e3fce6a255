"""The sizes of a model's layers, and the parameters and cache entries that follow from them."""

from dataclasses import dataclass
from typing import Any

from engines.settings import setting

MAX_LAYERS, MAX_HEADS, MAX_CONTEXT = 10_000, 10_000, 2**31


def _size(at_most: int = 2**31) -> Any:
    return setting(0, at_least=0, at_most=at_most)


@dataclass
class Shape:
    family: str | None = None
    """The model_type of its config.json."""
    layers: int = _size(MAX_LAYERS)
    hidden: int = _size()
    heads: int = _size(MAX_HEADS)
    kv_heads: int = _size(MAX_HEADS)
    head_dim: int = _size()
    intermediate: int = _size()
    vocab: int = _size()
    context: int = _size(MAX_CONTEXT)
    tied_embeddings: bool = False
    gated_mlp: bool = True
    gated_attention: bool = False
    value_dim: int = _size()
    """Of a head's values. Default: head_dim."""
    attention_params: int = _size(2**40)
    """Of one layer, where they do not follow from the heads."""
    encoder_params: int = _size(2**40)
    """Of vision and audio towers and embeddings for each layer, which take memory but next to no time on text."""
    draft_layers: int = _size(MAX_LAYERS)
    """For multi-token prediction. They are not among the layers."""

    # Where each layer is one block, or a search has removed some.
    layers_without_attention: int = _size(MAX_LAYERS)
    """They have no recurrence either."""
    layers_without_mlp: int = _size(MAX_LAYERS)

    # Mixture of experts.
    experts: int = _size()
    experts_per_token: int = _size()
    shared_experts: int = _size()
    """In units of a routed expert's width."""
    expert_intermediate: int = _size()
    expert_hidden: int = _size()
    """The narrower state that latent experts work on. Default: hidden."""
    dense_layers: int = _size(MAX_LAYERS)
    """How many layers have an MLP and no experts."""

    # Latent and sparse attention.
    kv_lora_rank: int = _size()
    q_lora_rank: int = _size()
    rope_dim: int = _size()
    sparse_tokens: int = _size()
    """Each token attends to at most this many cache entries, which an indexer picks."""
    kv_compression: float = setting(1.0, at_least=1, at_most=2**20)
    """How many tokens share a cache entry, averaged over the full layers."""

    # Layers whose cost does not grow with the context.
    window_layers: int = _size(MAX_LAYERS)
    window: int = _size()
    window_kv_heads: int = _size(MAX_HEADS)
    window_head_dim: int = _size()
    """These two where they differ from a full layer's."""
    linear_layers: int = _size(MAX_LAYERS)
    """Linear attention and Mamba, which keep a state of fixed size."""
    linear_key_heads: int = _size()
    linear_value_heads: int = _size()
    linear_head_dim: int = _size()
    linear_key_dim: int = _size()
    """Mamba's state size. Default: linear_head_dim."""

    @property
    def missing(self) -> list[str]:
        needed = ("layers", "hidden", "heads", "kv_heads", "head_dim", "intermediate", "vocab", "context")
        of_experts = ("experts_per_token", "expert_intermediate") if self.experts else ()
        return [name for name in (*needed, *of_experts) if not getattr(self, name)]

    @property
    def moe_layers(self) -> int:
        return max(0, self.layers - self.layers_without_mlp - self.dense_layers) if self.experts else 0

    @property
    def full_layers(self) -> int:
        """Those that keep the KV of the whole context."""
        return max(1, self.layers - self.window_layers - self.linear_layers - self.layers_without_attention)

    @property
    def tp_sizes(self) -> list[int]:
        """Those that divide its heads. A KV head may be copied to several ranks."""
        divisors = (tp for tp in range(1, self.heads + 1) if self.heads % tp == 0)
        return [tp for tp in divisors if self.kv_heads % tp == 0 or tp % self.kv_heads == 0]

    @property
    def params(self) -> int:
        return self.dense_params + self.expert_params + self.embedding_params + self.encoder_params

    @property
    def embedding_params(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied_embeddings else 2)

    @property
    def expert_params(self) -> int:
        """Of all routed experts."""
        one = self._mlp_matrices * (self.expert_hidden or self.hidden) * self.expert_intermediate
        return self.moe_layers * self.experts * one

    @property
    def dense_params(self) -> int:
        """Of the layers' matrices that every token passes through."""
        return self.mixer_params + self.mlp_params

    @property
    def mixer_params(self) -> int:
        """Of attention and recurrences, in all layers."""
        attending = max(0, self.layers - self.linear_layers - self.layers_without_attention)
        windows = min(attending, self.window_layers)
        keys = 2 * self.linear_key_heads * (self.linear_key_dim or self.linear_head_dim)  # and the queries
        values = 3 * self.linear_value_heads * self.linear_head_dim  # and their gate, and the output
        return (
            (attending - windows) * self._attention_params(self.kv_heads, self.head_dim)
            + windows * self._attention_params(*self._window_heads)
            + self.linear_layers * self.hidden * (keys + values)
        )

    @property
    def mlp_params(self) -> int:
        """Of dense MLPs, shared experts and the way to and from latent experts, in all layers."""
        dense = max(0, self.layers - self.layers_without_mlp - self.moe_layers) * self.intermediate
        shared = self.moe_layers * self.shared_experts * self.expert_intermediate
        return self.hidden * (self._mlp_matrices * (dense + shared) + self.moe_layers * 2 * self.expert_hidden)

    def kv_values_per_token(self, tp: int) -> float:
        """On one rank, over the full layers."""
        return self.full_layers * self._entry(self.kv_heads, self.head_dim, tp) / self.kv_compression

    def window_values_per_token(self, tp: int) -> int:
        """On one rank, over the window layers, for each token that is still within the window."""
        return self.window_layers * self._entry(*self._window_heads, tp)

    def state_values(self, tp: int) -> float:
        """Of one sequence on one rank, over the linear layers."""
        one = self.linear_head_dim * (self.linear_key_dim or self.linear_head_dim)
        return self.linear_layers * self.linear_value_heads / tp * one

    @property
    def _mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    @property
    def _window_heads(self) -> tuple[int, int]:
        return self.window_kv_heads or self.kv_heads, self.window_head_dim or self.head_dim

    def _entry(self, kv_heads: int, head_dim: int, tp: int) -> int:
        """A latent cache is not sharded, and neither is a single KV head."""
        if self.kv_lora_rank:
            return self.kv_lora_rank + self.rope_dim
        return max(1, kv_heads // tp) * (head_dim + (self.value_dim or head_dim))

    def _attention_params(self, kv_heads: int, head_dim: int) -> int:
        if self.attention_params:
            return self.attention_params
        value_dim = self.value_dim or head_dim
        output = self.heads * value_dim * self.hidden * (2 if self.gated_attention else 1)
        if not self.kv_lora_rank:
            return self.hidden * (self.heads * head_dim + kv_heads * (head_dim + value_dim)) + output
        query_width = self.heads * (head_dim + self.rope_dim)
        query = self.q_lora_rank * (self.hidden + query_width) if self.q_lora_rank else self.hidden * query_width
        expanded = self.kv_lora_rank * self.heads * (head_dim + value_dim)
        return query + self.hidden * (self.kv_lora_rank + self.rope_dim) + expanded + output
