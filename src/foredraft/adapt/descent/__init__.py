"""Learning by gradient: the drafter as parameters, its loss and its optimiser."""
