"""A model's shape and number formats: all that sizing and simulation need to know of it."""

from dataclasses import dataclass, field

from engines.settings import setting

# Block formats include their scales.
WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "int8": 1.0, "nvfp4": 0.5625, "mxfp4": 0.53125, "int4": 0.53125}
DTYPE_BYTES = {"auto": 2.0, "bfloat16": 2.0, "float16": 2.0, "float32": 4.0}
KV_BYTES = {"bfloat16": 2.0, "float16": 2.0, "fp8": 1.0, "fp8_e4m3": 1.0, "fp8_e5m2": 1.0, "nvfp4": 0.5625}


@dataclass
class Shape:
    family: str | None = None
    """The model_type of its config.json."""
    layers: int = setting(0, at_least=0)
    hidden: int = setting(0, at_least=0)
    heads: int = setting(0, at_least=0)
    kv_heads: int = setting(0, at_least=0)
    head_dim: int = setting(0, at_least=0)
    intermediate: int = setting(0, at_least=0)
    vocab: int = setting(0, at_least=0)
    context: int = setting(0, at_least=0)
    tied_embeddings: bool = False
    gated_mlp: bool = True

    # Mixture of experts.
    experts: int = setting(0, at_least=0)
    experts_per_token: int = setting(0, at_least=0)
    shared_experts: int = setting(0, at_least=0)
    expert_intermediate: int = setting(0, at_least=0)
    dense_layers: int = setting(0, at_least=0)
    """How many layers have no experts."""

    # Multi-head latent attention.
    kv_lora_rank: int = setting(0, at_least=0)
    q_lora_rank: int = setting(0, at_least=0)
    rope_dim: int = setting(0, at_least=0)
    value_dim: int = setting(0, at_least=0)
    """Of a latent head's values. Default: head_dim."""
    sparse_tokens: int = setting(0, at_least=0)
    """Each token attends to at most this many others, which an indexer picks."""

    # Layers whose cost does not grow with the context.
    window_layers: int = setting(0, at_least=0)
    window: int = setting(0, at_least=0)
    linear_layers: int = setting(0, at_least=0)
    linear_key_heads: int = setting(0, at_least=0)
    linear_value_heads: int = setting(0, at_least=0)
    linear_head_dim: int = setting(0, at_least=0)

    @property
    def missing(self) -> list[str]:
        needed = ("layers", "hidden", "heads", "kv_heads", "head_dim", "intermediate", "vocab", "context")
        return [name for name in needed if not getattr(self, name)]

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers if self.experts else 0

    @property
    def full_layers(self) -> int:
        """Those that keep the KV of the whole context."""
        return max(1, self.layers - self.window_layers - self.linear_layers)

    @property
    def embedding_params(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied_embeddings else 2)

    @property
    def expert_params(self) -> int:
        """Of all routed experts."""
        return self.moe_layers * self.experts * self._mlp_params(self.expert_intermediate)

    @property
    def dense_params(self) -> int:
        """Of the layers' matrices that every token passes through."""
        return (
            (self.layers - self.linear_layers) * self._attention_params
            + self.linear_layers * self._linear_attention_params
            + (self.layers - self.moe_layers) * self._mlp_params(self.intermediate)
            + self.moe_layers * self.shared_experts * self._mlp_params(self.expert_intermediate)
        )

    def kv_values_per_token(self, tp: int) -> int:
        """On one rank, over the full layers. A latent cache is not sharded, and neither is a single KV head."""
        if self.kv_lora_rank:
            return self.full_layers * (self.kv_lora_rank + self.rope_dim)
        return self.full_layers * 2 * max(1, self.kv_heads // tp) * self.head_dim

    def _mlp_params(self, width: int) -> int:
        return (3 if self.gated_mlp else 2) * self.hidden * width

    @property
    def _linear_attention_params(self) -> int:
        """Queries and keys; values, their gate and the output."""
        return self.hidden * self.linear_head_dim * (2 * self.linear_key_heads + 3 * self.linear_value_heads)

    @property
    def _attention_params(self) -> int:
        if not self.kv_lora_rank:
            return 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        query_width = self.heads * (self.head_dim + self.rope_dim)
        key_width, value_width = self.heads * self.head_dim, self.heads * (self.value_dim or self.head_dim)
        query = self.q_lora_rank * (self.hidden + query_width) if self.q_lora_rank else self.hidden * query_width
        latent = self.hidden * (self.kv_lora_rank + self.rope_dim) + self.kv_lora_rank * (key_width + value_width)
        return query + latent + value_width * self.hidden


@dataclass
class Speculative:
    method: str | None = None
    """Such as mtp, eagle3 or ngram. None turns speculative decoding off."""
    tokens: int | None = setting(None, at_least=1, at_most=64)
    """Drafted in a step, which then verifies one more."""
    draft: str | None = None
    """The draft model's hub id or folder, for a method that has one."""
    accept_length: float | None = setting(None, at_least=1, at_most=65)
    """The mean of the tokens that a step gains, the verified one included. Only predictions use it."""


@dataclass
class Model:
    name: str | None = None
    path: str | None = None
    """A hub id or a folder. Default: the checkpoint for the quantization."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    checkpoints: dict[str, str] = field(default_factory=dict)
    """A preset's hub id for each format of the weights. The first is its default."""
    checkpoint_format: str | None = setting(None, one_of=tuple(WEIGHT_BYTES))
    """What is stored at path. Found out when not given."""
    quantization: str | None = setting(None, one_of=tuple(WEIGHT_BYTES))
    dtype: str = setting("auto", one_of=tuple(DTYPE_BYTES))
    kv_dtype: str = setting("auto", one_of=("auto", *KV_BYTES))
    max_len: int | None = setting(None, at_least=2)
    dummy_weights: bool = False
    trust_remote_code: bool = False
    speculative: Speculative = field(default_factory=Speculative)
    shape: Shape = field(default_factory=Shape)

    @property
    def context_len(self) -> int:
        return self.max_len or self.shape.context

    @property
    def quantised_on_load(self) -> bool:
        return self.quantization not in (None, self.checkpoint_format)

    @property
    def dtype_bytes(self) -> float:
        return DTYPE_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> float:
        """Per parameter of the layers. Embeddings stay in dtype."""
        return self.dtype_bytes if self.quantization in (None, "bf16") else WEIGHT_BYTES[self.quantization or ""]

    @property
    def dense_weight_bytes(self) -> float:
        """The same, outside the routed experts: 4-bit checkpoints of MoE models leave the rest in dtype."""
        return self.dtype_bytes if self.shape.experts and self.weight_bytes < 1 else self.weight_bytes

    def kv_bytes_per_token(self, tp: int) -> float:
        """On one TP rank, over all layers."""
        return self.shape.kv_values_per_token(tp) * KV_BYTES.get(self.kv_dtype, self.dtype_bytes)
