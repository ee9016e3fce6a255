ttft_ms: 5000
tpot_ms: 100
attainment: 0.9
