"""Choosing tokens, and verifying drafts against those choices."""
