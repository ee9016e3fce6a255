"""What each pod of a deployment runs on Kubernetes: the planned commands, less the wiring that is added there."""
