# TensorRT-LLM always runs behind Dynamo's frontend.
name: trtllm
_target_: engines.dynamo.Dynamo
backend: trtllm
router: native
routing: round_robin
transfer: nixl  # or ucx
