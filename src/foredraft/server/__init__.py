"""The OpenAI-compatible server: FastAPI in front, and the engine in a process of its own."""
