# Completion in an editor: much context, a line or two out.
isl: 2000
isl_stdev: 1900
isl_max: 8000
osl: 30
osl_stdev: 50
