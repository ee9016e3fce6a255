"""What the workers and their GPUs did during a point, and what follows from it."""
