"""A model's shape and number formats: all that sizing and simulation need to know of it."""

from dataclasses import dataclass, field, replace
from typing import Any

from engines.settings import setting
from engines.shape import Shape as Shape

UNKNOWN_FORMAT = "unknown"
# Block formats include their scales.
WEIGHT_BYTES = {
    "bf16": 2.0,
    "fp8": 1.0,
    "mxfp8": 1.03125,
    "int8": 1.0,
    "nvfp4": 0.5625,
    "mxfp4": 0.53125,
    "int4": 0.53125,
    UNKNOWN_FORMAT: 1.0,
}
DTYPE_BYTES = {"auto": 2.0, "bfloat16": 2.0, "float16": 2.0, "float32": 4.0}
KV_BYTES = {"bfloat16": 2.0, "float16": 2.0, "fp8": 1.0, "fp8_e4m3": 1.0, "fp8_e5m2": 1.0, "nvfp4": 0.5625}
STATE_BYTES = 4  # a recurrent state is kept in float32


@dataclass
class Stored:
    """What a checkpoint says of itself, besides its shape and main format. Preflight finds it out."""

    path: str | None = None
    """The checkpoint that this and the shape were settled for."""
    attention: str | None = setting(None, one_of=tuple(WEIGHT_BYTES))
    mlp: str | None = setting(None, one_of=tuple(WEIGHT_BYTES))
    """The formats of attention, and of dense MLPs and shared experts."""
    block: int | None = setting(None, at_least=1)
    """FP8 weights are scaled in blocks of this many rows."""
    kv_dtype: str | None = setting(None, one_of=tuple(KV_BYTES))
    """What engines make of kv_dtype=auto for it."""
    remote_code: bool = False
    """It does not load without its own Python files."""
    bytes: int | None = setting(None, at_least=1, at_most=2**53)
    """Of its weights. Float32 counts as the 16 bits in which it is loaded."""
    folder: str | None = None
    """Where its files are on this machine, if its path is one of the container's mounts."""
    commit: str | None = None
    """The one that was fetched from the hub."""
    guesses: list[str] = field(default_factory=list)
    """Why its shape or size may be wrong."""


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
    stored_as: dict[str, Any] = field(default_factory=dict)
    """For each of those formats, the keys of stored."""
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
    typed_shape: list[str] = field(default_factory=list)
    """The keys of shape that the command line gave. They win over a config.json."""
    stored: Stored = field(default_factory=Stored)

    @property
    def known(self) -> bool:
        """False if its size is a guess, on which nothing is refused."""
        return not self.stored.guesses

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
    def cache_dtype(self) -> str:
        """kv_dtype, with what the checkpoint makes of auto."""
        return (self.stored.kv_dtype or "auto") if self.kv_dtype == "auto" else self.kv_dtype

    @property
    def fp8_block(self) -> int | None:
        return self.stored.block if self.quantization == "fp8" else None

    @property
    def attention_format(self) -> str:
        return self._part_format(self.stored.attention)

    @property
    def mlp_format(self) -> str:
        """Of dense MLPs and shared experts."""
        return self._part_format(self.stored.mlp)

    @property
    def weight_bytes(self) -> float:
        """Per parameter in the main format, which is that of the routed experts. Embeddings stay in dtype."""
        return self._bytes_in(self.quantization or "bf16")

    @property
    def dense_weight_bytes(self) -> float:
        """The mean outside the routed experts."""
        shape = self.shape
        mixers = shape.mixer_params * self._bytes_in(self.attention_format)
        return (mixers + shape.mlp_params * self._bytes_in(self.mlp_format)) / max(1, shape.dense_params)

    @property
    def size_correction(self) -> float:
        """The checkpoint's own size over that which its shape gives."""
        if not self.stored.bytes:
            return 1.0
        return self.stored.bytes / replace(self, quantization=self.checkpoint_format, dtype="auto")._bytes_by_shape()

    def loaded_bytes(self, dp: int = 1) -> float:
        """Of the weights that one DP rank holds. Experts are sharded over the ranks, with or without EP."""
        return self._bytes_by_shape(dp) * self.size_correction

    def kv_bytes_per_token(self, tp: int) -> float:
        """On one TP rank, over the layers that keep the whole context."""
        return self.shape.kv_values_per_token(tp) * self._kv_bytes

    def sequence_bytes(self, tp: int) -> float:
        """What a sequence keeps besides on one TP rank, however long it is: its windows and recurrent states."""
        windows = self.shape.window_values_per_token(tp) * min(self.shape.window, self.context_len)
        return windows * self._kv_bytes + self.shape.state_values(tp) * STATE_BYTES

    def size(self) -> dict[str, Any]:
        """The model_size of run.json."""
        by_size = not self.known and self.checkpoint_format != UNKNOWN_FORMAT
        return {
            "params": round(self.shape.params * (self.size_correction if by_size else 1)),
            "weight_bytes": round(self.loaded_bytes()),
            "kv_bytes_per_token": round(2 * self.shape.kv_values_per_token(1)),
            "known": self.known,
        }

    @property
    def _kv_bytes(self) -> float:
        return KV_BYTES.get(self.cache_dtype, self.dtype_bytes)

    def _part_format(self, stored: str | None) -> str:
        if stored and not self.quantised_on_load:
            return stored
        # 4-bit checkpoints of MoE models usually leave all but the routed experts in dtype.
        return "bf16" if self.shape.experts and self.weight_bytes < 1 else self.quantization or "bf16"

    def _bytes_in(self, weight_format: str) -> float:
        return self.dtype_bytes if weight_format == "bf16" else WEIGHT_BYTES[weight_format]

    def _bytes_by_shape(self, dp: int = 1) -> float:
        shape = self.shape
        layers = shape.dense_params * self.dense_weight_bytes + shape.expert_params / dp * self.weight_bytes
        return layers + (shape.embedding_params + shape.encoder_params) * self.dtype_bytes
