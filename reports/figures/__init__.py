"""The report's figures: what each shows, as plain data, and how it is drawn for the page and for files."""
