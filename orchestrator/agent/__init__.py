"""What runs inside a job: the node agents, which deploy a plan and sweep it."""
