name: lightllm
_target_: engines.lightllm.LightLlm
transfer: nccl
router: null  # its master for prefill and decode; the built-in proxy for aggregated workers, for which it has none
routing: round_robin
