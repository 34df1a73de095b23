"""Fitting a model that the user brings. pipeline.py has the steps in order."""
