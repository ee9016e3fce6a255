"""The first page of a report, as plain data: what to deploy, how sure that is, and what it rests on."""
