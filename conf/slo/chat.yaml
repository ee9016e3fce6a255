ttft_ms: 1000
tpot_ms: 50
attainment: 0.9
