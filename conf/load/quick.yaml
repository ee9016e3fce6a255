concurrency: [1, 4, 16, 64]
requests_per_user: 3
min_requests: 6
timeout_s: 300
