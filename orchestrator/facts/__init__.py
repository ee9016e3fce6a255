"""What a plan depends on outside the config: GPUs, the engine's install, the model's files, an endpoint."""
