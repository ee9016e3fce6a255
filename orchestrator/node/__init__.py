"""One node's processes, ports and GPUs."""
