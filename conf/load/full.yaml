concurrency: [1, 2, 4, 8, 16, 32, 64, 128, 256]
requests_per_user: 10
seconds_per_rate: 60
min_requests: 20
timeout_s: 800
