"""What is sent and when: synthetic prompts, traces, the user's own conversations, and arrival times."""
