"""Exits for a model that was not written to have them."""
