"""To and from the files that describe a Hugging Face checkpoint."""

from engines.hf_config.dummy import dummy_llama_files
from engines.hf_config.formats import read_storage, read_weight_format
from engines.hf_config.layout import read_shape

__all__ = ["dummy_llama_files", "read_shape", "read_storage", "read_weight_format"]
