defaults:
  - llama70b
  - _self_

name: llama70b_fp8
quantization: fp8
