# A coding agent: a large shared system prompt, a context that grows with each tool result, and parallel subrequests.
# The lengths are round figures, not a measured trace.
isl: 8000
isl_stdev: 1500
isl_cached: 6000
osl: 200
osl_stdev: 150
turns: 12
turn_isl: 1000
think_s: 1
subrequests: 3
subrequests_every: 4
