# vLLM where there are GPUs or with hardware=cpu, else the simulator.
name: auto
