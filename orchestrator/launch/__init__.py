"""Both ends of a launch: the terminal that submits and follows a job, and the node agent inside it."""
