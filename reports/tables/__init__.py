"""The tables of a report, as plain data."""
