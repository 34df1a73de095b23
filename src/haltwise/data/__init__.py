"""Readers for tables, images and arrays."""
