"""Finds out whether a drafter accepts less than it could, and why."""
