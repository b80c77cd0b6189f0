"""What `--draft-tokens auto` does: it spends each pass's rows where they buy the most tokens per second."""
