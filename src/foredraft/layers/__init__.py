"""The building blocks that targets and drafters share."""
