"""The cheap models that answer before the reference: their networks, their choice and their training."""
