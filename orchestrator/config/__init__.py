"""From command-line overrides to a typed, checked config."""
