name: sim
_target_: engines.sim.adapter.Simulator
transfer: nixl
