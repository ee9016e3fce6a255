"""Which load comes next, and the capacity that the points show."""
