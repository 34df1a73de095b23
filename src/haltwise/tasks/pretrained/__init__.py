"""A model that the user brings, or a classifier trained from scratch, with exits after its blocks."""
