"""Training a drafter: the target writes replies, and the drafter learns to foresee them."""
