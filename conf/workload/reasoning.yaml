# A short question, and a long chain of thought.
isl: 500
isl_stdev: 300
osl: 4000
osl_stdev: 3000
