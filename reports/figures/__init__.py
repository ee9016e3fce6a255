"""The report's figures: what each shows, as plain data, and how matplotlib draws it for the page and for files."""
