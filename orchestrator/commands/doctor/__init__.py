"""`pdrun doctor`: whether this machine or cluster can run a config, and what its hardware can do."""
