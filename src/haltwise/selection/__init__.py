"""Choosing a stop rule: ranking on tuning data, testing on calibration data, and timing those that pass."""
