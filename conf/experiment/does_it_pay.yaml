# @package _global_
# Three splits of four GPUs against the aggregated baseline, each at the highest load within the SLO.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      topology: 1p3d,2p2d,3p1d,4agg
      workload: chat,rag
load:
  search: true
