"""Reading safetensors files, sharded or not, against the shapes that a config promises."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foredraft.errors import CheckpointError, InsufficientMemoryError, TensorError
from foredraft.layers.shapes import Shapes
from foredraft.memory import available_bytes, format_bytes
from foredraft.models.checkpoint import Checkpoint
from foredraft.ops import quantised

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8, "int4": quantised.INT4}
WEIGHTS_FILE = "model.safetensors"

QUANTISED_MARK = {"foredraft.quantised": "1"}
"""In the metadata of a file whose I8 tensors are matrices in the layout of `ops.quantised`, with its version."""

_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16")
_OUR_INT8 = "int8 in groups"
_INT8_GROUP_BYTES = quantised.group_bytes(torch.int8)


@dataclass(frozen=True)
class _Entry:
    path: Path
    stored_name: str
    shape: tuple[int, ...]
    kind: str


class Weights:
    def __init__(self, checkpoint: Checkpoint, renamed: Mapping[str, str] | None = None) -> None:
        """`renamed` maps the other beginnings that tensors' names may have to the ones that we use."""
        self._name = checkpoint.name
        self._entries: dict[str, _Entry] = {}
        self.files = _weight_files(checkpoint)
        for path in self.files:
            try:
                with safe_open(path, framework="pt") as file:
                    ours = QUANTISED_MARK.items() <= (file.metadata() or {}).items()
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        tensor = file.get_slice(name)
                        shape, kind = tuple(tensor.get_shape()), tensor.get_dtype()
                        if ours and kind == "I8" and len(shape) == 2 and not shape[1] % _INT8_GROUP_BYTES:
                            shape, kind = (shape[0], shape[1] // _INT8_GROUP_BYTES * quantised.GROUP_SIZE), _OUR_INT8
                        self._entries[_rename(name, renamed or {})] = _Entry(path, name, shape, kind)
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is cut off or damaged ({error}); download it again") from error

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def check(self, expected: Shapes, *, unchecked: Callable[[str], bool]) -> None:
        """Every tensor must be there in floating point with its shape, and no other: nothing is skipped or made up."""
        for name, shape in expected.items():
            entry = self._entries.get(name)
            if entry is None:
                raise TensorError(f"{self._name} lacks the tensor {name}; use a complete, unquantised checkpoint")
            if entry.kind not in (*_FLOAT_TYPES, _OUR_INT8):
                raise TensorError(
                    f"{self._name} stores {name} as {entry.kind}, an unsupported quantisation; use bf16, fp16 or fp32"
                )
            if entry.shape != shape:
                raise TensorError(
                    f"{self._name} has {name} of shape {list(entry.shape)}, but its config.json implies {list(shape)}; "
                    "use the config that belongs to these weights"
                )
        for name in self._entries:
            if name not in expected and not unchecked(name):
                raise TensorError(
                    f"{self._name} has the unknown tensor {name}; its variant of the architecture is not supported"
                )

    def check_finite(self, names: Iterable[str]) -> None:
        """For a drafter. A target's damage shows in its logits, but verification would hide a drafter's."""
        for name in names:
            tensor = self.read(name)
            numbers = tensor if tensor.is_floating_point() else quantised.values_and_scales(tensor)[1]
            if not torch.stack(numbers.aminmax()).isfinite().all():
                raise TensorError(f"{self._name} has numbers that are not finite in {name}; download it again")

    def dtype_for(self, precision: str) -> torch.dtype:
        """`auto` rounds nothing: it gives bf16 only if every matrix is stored so, and widens fp16 to fp32."""
        if precision != "auto":
            return PRECISIONS[precision]
        kinds = {entry.kind for entry in self._entries.values() if len(entry.shape) >= 2 and min(entry.shape) > 1}
        return torch.int8 if _OUR_INT8 in kinds else torch.bfloat16 if kinds <= {"BF16"} else torch.float32

    def read(self, name: str) -> Tensor:
        """Matrices come as stored, mapped from the file; vectors as float32 copies.

        The file is opened anew each time, so that a matrix stops being resident as soon as it is dropped.
        """
        entry = self._entries[name]
        try:
            with safe_open(entry.path, framework="pt") as file:
                tensor: Tensor = file.get_tensor(entry.stored_name)
        except (SafetensorError, OSError) as error:  # a vision tower is read long after the files were checked
            raise CheckpointError(f"{entry.path} can no longer be read ({error}); load the model again") from error
        return tensor.to(torch.float32, copy=True) if tensor.ndim == 1 and tensor.is_floating_point() else tensor


def tensor_names(checkpoint: Checkpoint) -> Iterable[str]:
    """A sharded model's index tells them, with no download of its weights."""
    return Weights(checkpoint) if checkpoint.find(WEIGHTS_FILE) else _shards(checkpoint)


def _rename(name: str, renamed: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in renamed.items() if name.startswith(old)), name)


def weight_bytes(shapes: Shapes, dtype: torch.dtype) -> int:
    return round(sum(map(math.prod, shapes.values())) * quantised.bytes_per_weight(dtype))


def require_memory(name: str, shapes: Shapes, dtype: torch.dtype) -> None:
    needed, available = weight_bytes(shapes, dtype), available_bytes()
    if needed > available:
        halving = {torch.float32: ", or bf16 weights", torch.bfloat16: ", or int8 weights"}.get(dtype, "")
        raise InsufficientMemoryError(
            f"{name} needs {format_bytes(needed)} of memory for its weights, but {format_bytes(available)} is free; "
            f"use a smaller model{halving}"
        )


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    if single := checkpoint.find(WEIGHTS_FILE):
        return [single]
    paths = []
    for shard in sorted(set(_shards(checkpoint).values())):
        path = checkpoint.find(shard)
        if path is None:
            raise checkpoint.lacking(shard, f"{checkpoint.name} lacks the weights file {shard}; download it again")
        paths.append(path)
    return paths


def _shards(checkpoint: Checkpoint) -> dict[str, str]:
    """Each tensor's file."""
    index = checkpoint.read_json(_INDEX_FILE)
    if index is None:
        raise checkpoint.lacking(
            WEIGHTS_FILE,
            f"{checkpoint.name} has no {WEIGHTS_FILE} or {_INDEX_FILE}; only safetensors weights are supported",
        )
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise CheckpointError(f"{_INDEX_FILE} of {checkpoint.name} needs a weight_map to files in the same folder")
    return shards
