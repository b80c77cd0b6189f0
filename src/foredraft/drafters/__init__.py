"""Drafters: the protocol that the engine drives, and the methods that follow it."""
