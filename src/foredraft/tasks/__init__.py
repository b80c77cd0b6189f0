"""A request and its reply, whether it came over HTTP, from Python or from the command line."""
