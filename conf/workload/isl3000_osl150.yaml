isl: 3000
isl_cached: 0
osl: 150
