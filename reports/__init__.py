"""Run folders to HTML, figures and terminal tables."""
