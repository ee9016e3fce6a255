"""The simulator: a clock-free scheduler and cost model, and a server that runs them in real time."""
