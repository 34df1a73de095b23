"""Stop rules, and the mathematics of learning them."""
