"""One file of tensors: safetensors, or a pickle that `torch.save` wrote. GGUF's is in gguf/container.py."""

import pickle
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foredraft.core.errors import CheckpointError

_KINDS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    kind: str  # safetensors' name for the dtype, or GGUF's


class TensorFile(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: Mapping[str, str] = {}
        try:
            self._opened_as = self._state()
            self.headers = self._read_headers()
        except (SafetensorError, OSError) as error:
            raise damaged(path, error) from error

    def read(self, name: str) -> Tensor:
        """A vision tower is read long after the decoder, and must not come from the file's successor."""
        try:
            if self._state() == self._opened_as:
                return self._read(name)
            reason = "it has changed"
        except (SafetensorError, OSError) as error:
            reason = str(error)
        raise CheckpointError(f"{self.path} can no longer be read ({reason}); load the model again")

    @abstractmethod
    def release(self) -> None:
        """Gives back the memory that reading took. The file can still be read."""

    @abstractmethod
    def _read_headers(self) -> dict[str, Header]: ...

    @abstractmethod
    def _read(self, name: str) -> Tensor: ...

    def _state(self) -> tuple[Path, int, int]:
        status = self.path.stat()
        return self.path.resolve(), status.st_size, status.st_mtime_ns


class _Safetensors(TensorFile):
    """It is opened anew for each tensor, so that a matrix stops being resident as soon as it is dropped."""

    def release(self) -> None:
        pass

    def _read_headers(self) -> dict[str, Header]:
        with safe_open(self.path, framework="pt") as file:
            self.metadata = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return {name: Header(tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}

    def _read(self, name: str) -> Tensor:
        with safe_open(self.path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


class _Pickle(TensorFile):
    """It stays open until it is released, because finding one tensor means unpickling the list of all."""

    _tensors: dict[str, Tensor] | None = None

    def release(self) -> None:
        self._tensors = None

    def _read_headers(self) -> dict[str, Header]:
        return {
            name: Header(tuple(tensor.shape), _KINDS.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._opened().items()
        }

    def _read(self, name: str) -> Tensor:
        return self._opened()[name].detach().contiguous()

    def _opened(self) -> dict[str, Tensor]:
        if (tensors := self._tensors) is None:
            tensors = self._tensors = _unpickled(self.path)
        return tensors


def open_tensor_file(path: Path) -> TensorFile:
    return _Safetensors(path) if path.suffix == ".safetensors" else _Pickle(path)


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        # The format from before PyTorch 1.6 is no archive, and cannot be mapped.
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:  # PyTorch's own message advises to let the file run code
        raise CheckpointError(
            f"{path} is damaged, or holds Python objects, which are never unpickled; "
            "download it again, or save the model's state_dict() alone"
        ) from error
    except Exception as error:  # a broken pickle fails with many kinds of exception
        raise damaged(path, error) from error
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {name: value for name, value in items if isinstance(name, str) and isinstance(value, Tensor)}
    if not tensors:
        raise CheckpointError(f"{path} holds no tensors by name; save the model's state_dict() alone")
    if any(tensor.is_meta or tensor.layout != torch.strided for tensor in tensors.values()):
        raise CheckpointError(f"{path} holds sparse tensors or ones without data; save the fully loaded model")
    return tensors


def damaged(path: Path, error: Exception) -> CheckpointError:
    reason = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
    return CheckpointError(f"{path} is cut off or damaged ({reason}); download it again")
