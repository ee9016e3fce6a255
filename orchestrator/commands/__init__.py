"""A file per command: each reads its arguments, calls the stages below, and returns an exit status."""
