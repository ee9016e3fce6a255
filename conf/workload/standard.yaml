isl: 1024
osl: 128
