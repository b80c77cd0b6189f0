"""The GPU backend: PyTorch's matrix products, Triton kernels for the rest, and CUDA graphs around whole passes."""
