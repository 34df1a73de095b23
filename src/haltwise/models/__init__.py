"""The user's model: loading it, feeding it, and giving it exits."""
