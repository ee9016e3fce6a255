"""What is to run, as data: the job, its placement and its plan."""
