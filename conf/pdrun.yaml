# Not named config.yaml, so that another Hydra project's conf/ in the working directory cannot replace it.
defaults:
  - schema
  - _self_
  - topology: 1p1d
  - model: llama8b
  - engine: auto
  - hardware: auto
  - launcher: local
  - workload: auto
  - load: auto
  - slo: chat
  - experiment: null
