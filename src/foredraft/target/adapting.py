"""Fits an adapter to a target: some of its tensors take the place of the base's, and the others run beside them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.lora.adapter import Adapter, unsupported
from foredraft.checkpoints.weights import Weights
from foredraft.layers.low_rank import Update
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight
from foredraft.target.spec import HEAD, TargetSpec
from foredraft.target.tensor_naming import own_names


@dataclass(frozen=True)
class _Changed(Entry):
    """It has the base's precision, as it had in training, so that an adapter in fp32 does not widen the whole model."""

    make: Callable[[], Tensor]

    @classmethod
    def of(cls, old: Entry, make: Callable[[], Tensor], shape: tuple[int, ...] | None = None) -> "_Changed":
        return cls(
            old.file, old.stored_name, "changed", shape or old.shape, (old.format or Format.BF16).unquantised, make
        )

    def read(self) -> Tensor:
        return self.make()

    def _as_stored(self) -> Weight:
        return Weight.of(self.read()).to(self.format or Format.FP32)


def adapt(weights: Weights, spec: TargetSpec, adapter: Adapter) -> dict[str, Update]:
    """Changes `weights`, and returns the updates of the decoder's matrices."""
    fitting = _Fitting(weights, spec, adapter)
    fitting.replace_tensors()
    fitting.replace_token_rows()
    return fitting.updates()


class _Fitting:
    def __init__(self, weights: Weights, spec: TargetSpec, adapter: Adapter) -> None:
        self._weights = weights
        self._spec = spec
        self._adapter = adapter
        self._own_name = own_names(spec)
        self._is_tied = spec.tied and (HEAD not in weights or weights.are_equal(HEAD, spec.embedding_name))
        self._tables = spec.embedding_name, HEAD

    def replace_tensors(self) -> None:
        """A table that was trained in place is both the embedding and the head, if those are tied."""
        replacements = self._adapter.replacements
        copies = [name for name in replacements if name in self._adapter.untied]
        for stored_name in [*(name for name in replacements if name not in self._adapter.untied), *copies]:
            name, new = self._own_name(stored_name), replacements[stored_name]
            old = self._entry(name)
            is_resized = name in self._tables and new.shape == (self._spec.vocab_size, *old.shape[1:])
            if not is_resized:
                self._check_shape(name, new.shape)
            self._put(name, _Changed.of(old, new.read, new.shape), unties=stored_name in self._adapter.untied)

    def replace_token_rows(self) -> None:
        for stored_name, (ids, rows) in self._adapter.token_rows.items():
            old = self._entry(name := self._own_name(stored_name))
            if rows.shape != (len(ids), *old.shape[1:]) or not all(0 <= id < old.shape[0] for id in ids):
                raise self._adapter.misfit(self._spec.name, f"its trainable_token_indices are no rows of {name}")
            self._put(name, _Changed.of(old, partial(_with_rows, old, ids, rows)), unties=False)

    def updates(self) -> dict[str, Update]:
        outline, vision = self._spec.outline, self._spec.vision
        matrices = {*outline.tensors.keys() - outline.tables - outline.read_shares.keys(), *self._tables}
        beside = {}
        for stored_name, update in self._adapter.updates.items():
            name = self._own_name(stored_name)
            if name in outline.ignored or name.startswith(self._spec.architecture.skipped):
                continue
            if name in matrices:
                beside[name] = update
                if name == HEAD and HEAD not in self._weights and update.lengths is not None:
                    self._weights.put(HEAD, self._entry(HEAD))  # DoRA reads it by its name
            elif name not in self._weights:
                raise self._adapter.misfit(self._spec.name, f"there is no {name}")
            elif vision and name.startswith(vision.modules) and update.bias is None:
                old = self._entry(name)  # a tower runs in float32, which loses nothing of the sum
                self._weights.put(name, _Changed.of(old, partial(_merged, old, update)))
            else:
                raise unsupported(self._adapter.name, f"an update of {name}")
            self._check_shape(name, update.shape)
        return beside

    def _entry(self, name: str) -> Entry:
        if name == HEAD and self._is_tied:
            name = self._spec.embedding_name
        if name not in self._weights:
            raise self._adapter.misfit(self._spec.name, f"there is no {name}")
        return self._weights.entry(name)

    def _put(self, name: str, entry: Entry, *, unties: bool) -> None:
        if self._is_tied and name in self._tables:
            if not unties:
                self._weights.discard([HEAD] if HEAD in self._weights else [])
                name = self._spec.embedding_name
            else:
                self._weights.put(HEAD, self._entry(HEAD))
                self._is_tied = False
        self._weights.put(name, entry)
        if self._adapter.path not in self._weights.files:  # by which packed weights are cached
            self._weights.files.append(self._adapter.path)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != (actual := self._entry(name).shape):
            raise self._adapter.misfit(self._spec.name, f"it takes {name} to be {list(shape)}, and not {list(actual)}")


def _with_rows(table: Entry, ids: list[int], rows: Tensor) -> Tensor:
    return table.numbers().index_copy(0, torch.tensor(ids, dtype=torch.int64), rows)


def _merged(matrix: Entry, update: Update) -> Tensor:
    base = Weight.of(matrix.numbers())
    summed = update.added_to(base)
    return summed if update.lengths is None else summed * update.stretches(base)[:, None]
