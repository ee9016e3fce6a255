concurrency: [1, 8, 32, 64, 128]
requests_per_user: 3
seconds_per_rate: 8
min_requests: 6
timeout_s: 300
