ttft_ms: 300
tpot_ms: 20
attainment: 0.9
