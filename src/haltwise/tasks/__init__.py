"""One folder per task: its models and its recipe."""
