"""The YAML groups that Hydra composes. A package only so that they install with the code."""
