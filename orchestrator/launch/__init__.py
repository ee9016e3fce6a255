"""Both ends of a launch: the terminal that submits and follows a job, and the node agents inside it."""
