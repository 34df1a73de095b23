"""The papers' experiments: `haltwise reproduce`."""
