"""The step loop, and the scheduling around it."""
