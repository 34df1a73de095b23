"""What answering needs once a model is fitted. Nothing here imports torch."""
