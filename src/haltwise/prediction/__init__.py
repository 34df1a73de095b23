"""Answering with a fitted model or an exported file. Nothing here needs torch."""
