"""Removing noise from photos."""
