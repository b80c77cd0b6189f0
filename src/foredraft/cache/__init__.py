"""Paged keys and values, recurrent states, and their bookkeeping."""
