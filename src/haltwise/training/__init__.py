"""Per-sample losses, objectives and the trainer."""
