"""A fitted model that the user brought: its stages, how it answers, and how it is saved."""
