"""The command's exit statuses. On signal N it is 128 + N."""

DONE = 0
FAILED = 1
BAD_INPUT = 2
"""Nothing was started."""
INVALID = 3
"""Finished, but a point failed its audit."""
REGRESSED = 4
"""`pdrun report baseline=...` found the new runs worse."""
