"""The verbs: fit, load and evaluate."""
