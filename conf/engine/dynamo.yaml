name: dynamo
_target_: engines.dynamo.Dynamo
backend: vllm  # or sglang, or mocker
router: native
routing: round_robin
transfer: nixl
