name: sglang
_target_: engines.sglang.Sglang
transfer: nixl
