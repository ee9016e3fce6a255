"""The user's own prompts: texts, conversations and whole requests."""
