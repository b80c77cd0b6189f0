"""Drafted against plain decoding, measured side by side."""

BUILT_IN = ("gsm8k", "humaneval", "mtbench")
DEFAULT_LIMIT = 4
