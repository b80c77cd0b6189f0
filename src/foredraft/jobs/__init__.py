"""Batch jobs: a file of prompts becomes a file of replies, over as many runs as it takes."""
