"""Backends: the `Ops` protocol, its PyTorch reference, the native CPU kernels and the Triton ones."""

import importlib.util
import logging
import os

import torch

from foredraft.core.cores import FreeCores
from foredraft.core.errors import OptionError
from foredraft.ops.device import HOST, devices_for
from foredraft.ops.protocol import Ops
from foredraft.ops.reference import TorchOps

_log = logging.getLogger(__name__)


def create_ops(backend: str, threads: int, rank: int = 0, num_ranks: int = 1) -> Ops:
    device = HOST if backend == "cpu" else devices_for(num_ranks)[rank]
    if backend == "cuda" or (backend, device.type) == ("auto", "cuda"):
        return _cuda_ops(device, required=backend == "cuda")
    if backend == "torch" or device != HOST:
        return TorchOps(device)
    try:
        from foredraft.ops.cpu import CpuOps
    except ImportError as error:
        built = importlib.util.find_spec("foredraft.ops._native") is not None
        fault = f"do not load ({error})" if built else "were not built when Foredraft was installed"
        cure = "reinstall it with Python's headers and a C++17 compiler that has OpenMP"
        if backend == "cpu":
            raise OptionError(f"the native kernels {fault}; {cure}, or use --backend torch") from error
        _log.warning("the native kernels %s, so the slower torch backend runs; %s", fault, cure)
        return TorchOps()
    return CpuOps(threads, free_cores=FreeCores(threads))


def _cuda_ops(device: torch.device, *, required: bool) -> Ops:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise OptionError(f"--backend cuda needs a CUDA or ROCm GPU, and PyTorch offers {device}; use --backend auto")
    try:
        from foredraft.ops.cuda.backend import CudaOps
        from foredraft.ops.cuda.check import fault_of
    except ImportError as error:
        fault: str | None = f"do not load ({error}), so install the extra `cuda`"
    else:
        ops = CudaOps(device)
        if not (fault := fault_of(ops)):
            return ops
    if required:
        raise OptionError(f"the Triton kernels {fault}; --backend torch runs without them")
    _log.warning("the Triton kernels %s; using the slower torch backend", fault)
    return TorchOps(device)
