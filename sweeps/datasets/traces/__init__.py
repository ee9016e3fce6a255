"""Request traces: when each request came, how long it was, and what it shared."""
