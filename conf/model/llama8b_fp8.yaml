defaults:
  - llama8b
  - _self_

name: llama8b_fp8
quantization: fp8
