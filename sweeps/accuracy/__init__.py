"""Whether a deployment's answers are right: scores from lm-evaluation-harness, and saved replies."""
