"""DFlash: a few layers that read the target's features and guess a whole block in one pass."""
