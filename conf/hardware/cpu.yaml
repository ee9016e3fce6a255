name: cpu
kind: cpu
