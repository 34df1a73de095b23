"""The saved folder. docs/format.md describes what is written."""
