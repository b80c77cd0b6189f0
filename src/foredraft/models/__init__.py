"""Target models: finding a checkpoint, reading it, and running it."""
