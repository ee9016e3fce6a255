# A long document in, a few paragraphs out.
isl: 8000
isl_stdev: 4000
osl: 300
osl_stdev: 100
