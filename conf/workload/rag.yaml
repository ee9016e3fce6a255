# Retrieved passages after one of a few sets of instructions.
isl: 4000
isl_stdev: 1500
isl_cached: 500
prefix_groups: 4
osl: 250
osl_stdev: 120
