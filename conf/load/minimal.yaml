concurrency: [1, 2, 4]
requests_per_user: 2
seconds_per_rate: 20
min_requests: 4
timeout_s: 600
