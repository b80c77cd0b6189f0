"""The CUDA backend on a GPU, or else under Triton's interpreter."""

from dataclasses import fields, is_dataclass, replace

import torch

from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.cuda.backend import CudaOps
from foredraft.ops.device import HOST

HAS_GPU = torch.cuda.is_available()
KERNELS = [*supported_instruction_sets(), "cuda"]


def kernels(name, threads=2):
    return CudaOps(torch.device("cuda", 0) if HAS_GPU else HOST) if name == "cuda" else CpuOps(threads, name)


def on(ops, value):
    """A tensor, or a dataclass with its tensors, on the backend's device."""
    if is_dataclass(value):
        return replace(value, **{field.name: on(ops, getattr(value, field.name)) for field in fields(value)})
    return value.to(ops.device, copy=True) if isinstance(value, torch.Tensor) else value
