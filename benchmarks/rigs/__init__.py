"""What the benchmarks of the client and the proxy share: the server of known timing, the peers, and their meters."""
