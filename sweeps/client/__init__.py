"""The load generator: bare sockets, kernel stamps, and parsing that waits for a quiet moment."""
