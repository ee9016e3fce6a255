isl: 128
osl: 16
