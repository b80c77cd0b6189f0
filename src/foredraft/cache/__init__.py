"""Paged keys and values, and the bookkeeping of their pages."""
