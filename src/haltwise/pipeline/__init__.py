"""The verbs: fit, load, calibrate, evaluate, export and the demo."""
