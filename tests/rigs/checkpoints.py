"""Folders that look like checkpoints. Their weights are holes, which take no disk."""

import json
from pathlib import Path

PLAIN = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
HYBRID = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEME*E" * 6,
    "hidden_size": 2560,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 1792,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "mlp_hidden_act": "relu2",
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "vocab_size": 131072,
    "max_position_embeddings": 131072,
}


def checkpoint(config, name="model", total_size=None, files=None):
    """files gives sizes by name."""
    folder = Path(name).absolute()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if total_size:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": total_size}}))
    for file, size in (files or {}).items():
        with (folder / file).open("wb") as stream:
            stream.truncate(size)
    return str(folder)
