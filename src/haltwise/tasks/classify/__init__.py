"""Classifiers of texts, images and tensors, made faster within a certified tolerance."""
