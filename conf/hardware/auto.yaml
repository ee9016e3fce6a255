# The GPUs that nvidia-smi lists, else h100.
name: auto
