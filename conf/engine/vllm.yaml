name: vllm
_target_: engines.vllm.Vllm
transfer: nixl
