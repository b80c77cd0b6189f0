"""A checkpoint's tensors, read against the shapes that a config promises."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from foredraft.checkpoints import adapters, configs
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.entries import Entry, entries_of, join_scales
from foredraft.checkpoints.grouped import join_groups
from foredraft.checkpoints.quantisation import (
    AWQ,
    COMPRESSED,
    GPTQ,
    OWN_FILES,
    USABLE_WEIGHTS,
    Quantisation,
    described_by,
    quantisation,
)
from foredraft.checkpoints.tensor_files import TensorFile, open_tensor_file
from foredraft.checkpoints.weight_files import weight_files
from foredraft.core.errors import CheckpointError, InsufficientMemoryError, TensorError
from foredraft.core.memory import format_bytes
from foredraft.layers.outline import Shapes
from foredraft.layers.precision import Precision
from foredraft.ops.device import HOST, free_bytes
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight


class Weights:
    def __init__(self, checkpoint: Checkpoint, renamed: Mapping[str, str] | Callable[[str], str] | None = None) -> None:
        """`renamed` gives our name for a stored one, or maps the other beginnings that names may have to ours."""
        self.checkpoint = checkpoint
        self._name = checkpoint.name
        self._opened, stored = _stored(checkpoint)
        self.files = [file.path for file in self._opened]
        self._entries: dict[str, Entry] = {}
        own_name = renamed if callable(renamed) else partial(_rename, renamed=renamed or {})
        for name, entry in stored:
            self._add(own_name(name), entry)
        with configs.reading_config(checkpoint.name):
            self.quantisation = quantisation(checkpoint.config) or self._described_beside(checkpoint)
        self._has_groups = bool(self.quantisation and self.quantisation.method in (AWQ, GPTQ, COMPRESSED))
        if self.quantisation and self._has_groups:
            join_groups(self._name, self._entries, self.quantisation)
        elif self.quantisation:
            join_scales(self._name, self._entries, self.quantisation)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def check(self, expected: Shapes, *, unchecked: Callable[[str], bool]) -> None:
        """Every tensor must be there in floating point with its shape, and no other: nothing is skipped or made up."""
        for name, shape in expected.items():
            entry = self._entries.get(name)
            if entry is None:
                raise TensorError(f"{self._name} lacks the tensor {name}; use a complete checkpoint")
            if entry.format is None:
                raise TensorError(
                    f"{self._name} stores {name} as {entry.kind}, an unsupported quantisation; {USABLE_WEIGHTS}"
                )
            if entry.shape != shape:
                raise TensorError(
                    f"{self._name} has {name} of shape {list(entry.shape)}, but its config.json implies {list(shape)}; "
                    "use the config that belongs to these weights"
                )
        for name in self._entries:
            if name not in expected and not unchecked(name) and not self._is_idle_bias(name):
                raise TensorError(
                    f"{self._name} has the unknown tensor {name}; its variant of the architecture is not supported"
                )

    def check_finite(self, names: Iterable[str]) -> None:
        """For a drafter. A target's damage shows in its logits, but verification would hide a drafter's."""
        for name in names:
            weight = self.weight(name)
            numbers = weight.scales if weight.format.is_roundable and weight.scales is not None else weight.floats()
            if not torch.stack(numbers.aminmax()).isfinite().all():
                raise TensorError(f"{self._name} has numbers that are not finite in {name}; download it again")

    def precision(self, option: str, supported: Collection[Format]) -> Precision:
        stored: Counter[Format] = Counter()
        for entry in self._entries.values():
            if entry.format and len(entry.shape) >= 2:
                stored[entry.format] += math.prod(entry.shape)
        return Precision.chosen(option, stored, supported)

    def stored_format(self, name: str) -> Format:
        """Of a checked tensor."""
        return self._entries[name].format or Format.FP32

    def formats(self, shapes: Shapes, precision: Precision, tables: Container[str] = ()) -> dict[str, Format]:
        """Those that checked tensors will be kept in."""
        return {
            name: (precision.of_table if name in tables else precision.of_matrix)(name, shape, self.stored_format(name))
            for name, shape in shapes.items()
        }

    def weight(self, name: str, *, transposed: bool = False) -> Weight:
        """Mapped from the file, in the format that it has there."""
        return self._entries[name].weight(transposed)

    def numbers(self, name: str) -> Tensor:
        """A copy in float32."""
        return self._entries[name].numbers().clone()

    def tensor(self, name: str) -> Tensor:
        """Of what is no weight, such as a table of token ids."""
        return self._entries[name].read()

    def are_equal(self, name: str, other_name: str) -> bool:
        return self._entries[name].equals(self._entries[other_name])

    def entry(self, name: str) -> Entry:
        return self._entries[name]

    def put(self, name: str, entry: Entry) -> None:
        self._entries[name] = entry

    def move(self, old_name: str, name: str) -> None:
        self._entries[name] = self._entries.pop(old_name)

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            del self._entries[name]

    def release(self) -> None:
        """Gives back the memory that reading took. Tensors can still be read."""
        for file in self._opened:
            file.release()

    def _described_beside(self, checkpoint: Checkpoint) -> Quantisation | None:
        """The tensors are looked at first, so that the hub is asked for these files only where they matter."""
        if not any(name.endswith(".qweight") for name in self._entries):
            return None
        for filename, method in OWN_FILES.items():
            if keys := checkpoint.read_json(filename):
                return described_by(keys, method)
        raise CheckpointError(
            f"its weights are quantised, but neither config.json nor a {' or '.join(OWN_FILES)} says how; "
            "use the files that came with them"
        )

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ saves zeros for a matrix that has no bias."""
        entry = self._entries[name]
        return self._has_groups and name.endswith(".bias") and entry.format is not None and not entry.numbers().any()

    def _add(self, name: str, entry: Entry) -> None:
        adapters.refuse_tensor(self._name, entry.stored_name)
        other = self._entries.get(name)
        if other and other.stored_name != entry.stored_name and not entry.equals(other):
            raise TensorError(
                f"{self._name} has both {other.stored_name} and {entry.stored_name}, and they differ; save it again"
            )
        self._entries[name] = entry


def _stored(checkpoint: Checkpoint) -> tuple[Sequence[TensorFile], Iterable[tuple[str, Entry]]]:
    """The files, and their tensors under the names that transformers saves."""
    if checkpoint.gguf:
        return checkpoint.gguf.files, checkpoint.gguf.entries()
    files = [open_tensor_file(path) for path in weight_files(checkpoint)]
    return files, ((entry.stored_name, entry) for file in files for entry in entries_of(file))


def _rename(name: str, renamed: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in renamed.items() if name.startswith(old)), name)


def weight_bytes(shapes: Shapes, formats: Format | Mapping[str, Format]) -> int:
    by_name = dict.fromkeys(shapes, formats) if isinstance(formats, Format) else formats
    return round(sum(math.prod(shape) * by_name[name].bytes_per_weight for name, shape in shapes.items()))


def require_memory(
    name: str, shapes: Shapes, formats: Format | Mapping[str, Format], device: torch.device = HOST, num_ranks: int = 1
) -> None:
    """Ranks on CPUs share one memory, and the others may have taken their part of it already."""
    total = weight_bytes(shapes, formats)
    needed = total // num_ranks
    available = free_bytes(device)
    if needed > available:
        bytes_per_weight = round(total / sum(map(math.prod, shapes.values())))
        halving = {4: ", or bf16 weights", 2: ", or int8 weights"}.get(bytes_per_weight, "")
        place = "" if device == HOST else f" on {device}"
        spreading = "" if device == HOST else ", or a larger --tensor-parallel-size"
        raise InsufficientMemoryError(
            f"{name} needs {format_bytes(needed)} of memory{place} for its weights, but {format_bytes(available)} is "
            f"free; use a smaller model{halving}{spreading}"
        )
