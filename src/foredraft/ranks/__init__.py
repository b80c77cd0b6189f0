"""Tensor parallelism. Rank 0 runs the one engine, and the other ranks repeat its calls on their slices."""
