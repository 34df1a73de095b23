"""What an answer is. Each kind of output has its own file, and its decoder in `inference`."""
