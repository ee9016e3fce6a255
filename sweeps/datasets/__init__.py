"""Readers for the user's own files: request traces and prompts."""
