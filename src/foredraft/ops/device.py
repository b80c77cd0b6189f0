"""Where tensors live: the host's memory, or an accelerator's."""

import gc
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.core.errors import ForedraftError, InsufficientMemoryError, OptionError
from foredraft.core.memory import Region, available_bytes, format_bytes

HOST = torch.device("cpu")

ARRAY = "_array"
"""The attribute in which a tensor on the host may keep its NumPy view."""


def devices_for(num_ranks: int) -> list[torch.device]:
    """One for each rank: a GPU if there is one, unless `FOREDRAFT_DEVICE` names the first."""
    found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    name = os.environ.get("FOREDRAFT_DEVICE") or found
    kind, _, number = name.partition(":")
    if kind not in ("cpu", found) or (number and (kind != "cuda" or not number.isdecimal())):
        choices = {"cpu": "cpu", "mps": "cpu or mps", "cuda": "cpu, cuda or cuda:N"}[found]
        raise OptionError(f"FOREDRAFT_DEVICE is {name!r}, but PyTorch has only {choices} here")
    if kind == "cpu":
        return [HOST] * num_ranks
    first, count = int(number or 0), torch.cuda.device_count() if kind == "cuda" else 1
    if first + num_ranks > count:
        raise OptionError(
            f"this takes {num_ranks} of the GPUs from number {first} on, but PyTorch sees {count}; "
            "lower --tensor-parallel-size, change FOREDRAFT_DEVICE, or use --backend cpu"
        )
    return [torch.device(kind, first + rank) for rank in range(num_ranks)]


def from_array(array: NDArray[Any]) -> Tensor:
    """A tensor that shares the array's numbers, and remembers it.

    A pass drives all code out of the processor's caches, and then any call into PyTorch takes tens of microseconds.
    """
    tensor = torch.from_numpy(array)
    tensor.__dict__[ARRAY] = array
    return tensor


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Its numbers on the host, which are shared if it lies there."""
    array: NDArray[Any] | None = tensor.__dict__.get(ARRAY)
    return tensor.cpu().numpy() if array is None else array


def put(tensor: Tensor, device: torch.device) -> Tensor:
    """CUDA has copied the source aside when the call returns, so there it need not wait for the work before it."""
    if device is HOST and ARRAY in tensor.__dict__:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda")


def put_numbers(numbers: Sequence[int], device: torch.device) -> Tensor:
    """As int64, such as rows to take."""
    return put(from_array(np.array(numbers, np.int64)), device)


def check_alive(device: torch.device) -> None:
    """After some faults, such as an illegal access, CUDA refuses everything for the rest of the process."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise ForedraftError(f"{device} has failed for good ({error}); start again") from error


def free_bytes(device: torch.device) -> int:
    if device == HOST:
        return available_bytes()
    gc.collect()  # an engine that was dropped may still hold its cache
    if device.type == "mps":
        return min(available_bytes(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


class DeviceRegion:
    """An accelerator's memory is taken whole, and none of it goes back before the rest."""

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        try:
            self.bytes = torch.zeros(num_bytes, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise InsufficientMemoryError(
                f"{device} refused {format_bytes(num_bytes)} of memory; free some, or lower --kv-cache-memory-bytes"
            ) from error


def reserve(num_bytes: int, device: torch.device) -> Region | DeviceRegion:
    return Region(num_bytes) if device == HOST else DeviceRegion(num_bytes, device)
