"""Removing noise from photos."""

from pathlib import Path

#: The saved model that comes with the package.
SHIPPED = Path(__file__).with_name("shipped")
