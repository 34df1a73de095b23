"""What a fitted model needs in service: the saved format and timing."""
