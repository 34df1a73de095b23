"""What every task shares: its options, its fitted model, held-out data, evaluation and the registry."""
