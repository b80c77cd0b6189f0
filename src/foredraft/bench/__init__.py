"""Drafted against plain decoding, measured side by side."""
