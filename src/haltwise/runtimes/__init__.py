"""What executes a model with exits, and how long that takes."""
