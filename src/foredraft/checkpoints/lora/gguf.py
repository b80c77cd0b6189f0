"""An adapter as llama.cpp's converter or Ollama writes it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.dialect import EMBEDDING, Dialect, Place
from foredraft.checkpoints.gguf.model import GgufModel
from foredraft.checkpoints.gguf.tensors import GgufEntry
from foredraft.checkpoints.lora.adapter import Adapter, unsupported
from foredraft.core.errors import CheckpointError
from foredraft.layers.low_rank import Update
from foredraft.ops.formats import Format

_HALVES = (".lora_a", ".lora_b")


def read_gguf(name: str, path: Path, model: str, base: GgufModel | None) -> Adapter:
    container = Container(path)
    keys = container.metadata
    if (keys.optional("general.type", str), keys.optional("adapter.type", str)) != ("adapter", "lora"):
        raise CheckpointError(f"{name} is no LoRA adapter; name a whole model with --model")
    if "adapter.alora.invocation_tokens" in keys:
        raise unsupported(name, "aLoRA's invocation tokens")
    adapter = Adapter(name, container.path, _base_name(container))
    if base is None:
        raise CheckpointError(f"the adapter {name} is a GGUF, and needs one as its base; or use its PEFT folder")
    if container.architecture != base.container.architecture:
        raise adapter.misfit(model, f"its architecture is {container.architecture[:80]!r}")
    for stored_name in container.tensors:
        if stored_name.endswith("_norm.weight"):
            norm = GgufEntry.of(container, stored_name)
            adapter.replacements.update(base.dialect.restored(norm, Place.of(stored_name)))
        elif not stored_name.endswith(_HALVES):
            raise unsupported(name, f"the tensor {stored_name[:80]!r}")
    for matrix in dict.fromkeys(each.rpartition(".")[0] for each in container.tensors if each.endswith(_HALVES)):
        if matrix not in base.container.tensors:
            raise adapter.misfit(model, f"there is no {matrix[:80]!r}")
        update = _update(name, container, matrix)
        if update.shape != (shape := base.container.header(matrix).shape):
            raise adapter.misfit(model, f"it takes {matrix} to be {list(update.shape)}, and not {list(shape)}")
        adapter.updates.update(_as_trained(base.dialect, matrix, GgufEntry.of(container, matrix + _HALVES[0]), update))
    if not adapter.updates:
        raise CheckpointError(f"{path} holds no LoRA tensors; convert the adapter again")
    return adapter


def _base_name(container: Container) -> str | None:
    address = container.metadata.optional("general.base_model.0.repo_url", str)
    return address and address.removeprefix("https://huggingface.co/")


def _update(name: str, container: Container, matrix: str) -> Update:
    if "_exps." in matrix:
        raise unsupported(name, f"updates of a mixture's experts ({matrix})")
    halves = [GgufEntry.of(container, matrix + half) for half in _HALVES if matrix + half in container.tensors]
    if len(halves) == 2 and all(half.format and len(half.shape) == 2 and 0 not in half.shape for half in halves):
        first, second = (half.numbers() for half in halves)
        down, up = (second.T, first) if matrix == EMBEDDING else (first, second)
        if len(down) == up.shape[1]:
            alpha = container.metadata.optional("adapter.lora.alpha", float)
            return Update(down, up, alpha / len(down) if alpha else 1.0)
    raise CheckpointError(f"the adapter {name} needs two matrices of one rank for {matrix}; convert it again")


def _as_trained(dialect: Dialect, matrix: str, entry: GgufEntry, update: Update) -> Iterator[tuple[str, Update]]:
    """The converter moved its rows and columns as it did the base's. Matrices of their numbers show where to."""

    def moved(numbers: Tensor) -> list[tuple[str, Entry]]:
        whole = replace(entry, kind="F32", format=Format.FP32).changed(lambda _: numbers.expand(shape), shape)
        return list(dialect.restored(whole, Place.of(matrix)))

    shape = update.shape
    row_numbers, column_numbers = (torch.arange(size, dtype=torch.float32) for size in shape)
    for (name, rows), (_, columns) in zip(moved(row_numbers[:, None]), moved(column_numbers), strict=True):
        down, up = update.down[:, columns.numbers()[0].long()], update.up[rows.numbers()[:, 0].long()]
        yield name, Update(down, up, update.scale)
