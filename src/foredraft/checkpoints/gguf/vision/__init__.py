"""A GGUF model's vision part, which lies in a file of its own: the mmproj. There is a class for each kind."""
