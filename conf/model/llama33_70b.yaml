defaults:
  - llama70b
  - _self_

name: llama33_70b
checkpoints:
  bf16: meta-llama/Llama-3.3-70B-Instruct
  fp8: RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic
  nvfp4: nvidia/Llama-3.3-70B-Instruct-NVFP4
