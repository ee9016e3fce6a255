# Conversations under one system prompt. The lengths are round figures, not a measured trace.
isl: 400
isl_stdev: 150
isl_cached: 200
osl: 250
osl_stdev: 150
turns: 4
turn_isl: 80
think_s: 2
api: chat
