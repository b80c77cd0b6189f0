"""Fitting a drafter in small pieces, with neither a folder nor a deadline: for `train/`, and for an idle engine."""
