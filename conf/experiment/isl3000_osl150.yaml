# @package _global_
# A published recipe for comparing disaggregated with aggregated serving: 3,000 uncached prompt tokens,
# 150 output tokens, 1 to 256 users, 10 requests each and at least 20, 800 s per point.
defaults:
  - override /workload: isl3000_osl150
  - override /load: full
