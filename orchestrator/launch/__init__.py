"""The terminal's side of a job: submitting it, following it, and recording how it ended."""
