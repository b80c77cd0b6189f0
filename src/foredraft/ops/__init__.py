"""Backends: the `Ops` protocol, its PyTorch reference and the native CPU kernels."""

import logging

from foredraft.errors import OptionError
from foredraft.ops.protocol import Ops
from foredraft.ops.reference import TorchOps

_log = logging.getLogger(__name__)


def create_ops(backend: str, threads: int) -> Ops:
    if backend == "torch":
        return TorchOps()
    try:
        from foredraft.ops.cpu import CpuOps
    except ImportError as error:
        if backend == "cpu":
            raise OptionError(f"the native kernels do not load ({error}); reinstall, or use --backend torch") from error
        _log.warning("the native kernels do not load (%s); using the slower torch backend", error)
        return TorchOps()
    return CpuOps(threads)
