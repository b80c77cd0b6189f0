"""A round of learning for an idle engine: a few passes over some replies, and then a trial on others."""

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from foredraft.adapt.descent import evaluation, examples, initial, objective
from foredraft.adapt.descent.optimizer import Soap
from foredraft.adapt.descent.parameters import OWN_TABLES, Parameters, Start, Tables
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.descent.yielding import YieldingOps
from foredraft.adapt.pieces import Pieces, in_background
from foredraft.adapt.samples import STORED_DTYPE, Sample, load_groups, save_groups
from foredraft.adapt.verdict import Win, judge
from foredraft.core.errors import InsufficientMemoryError, TrainingError
from foredraft.core.memory import available_bytes, format_bytes
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.ops.device import HOST
from foredraft.target.decoder import Target

MOST_BYTES = 4_000_000_000

_RECIPE = Recipe(
    blocks_per_batch=((7, 16), (5, 48), (3, 192)), blocks_per_example=64, matrix_rate=4e-4, vector_rate=3e-3
)
_WARM_UP_STEPS = 3
_DECAY_SHARE = 0.8
_WIDEST_BASIS = 512  # whose eigenvectors take a twentieth of a second
_SAVE_SECONDS = 20
_MEASURED_SAMPLES, _MEASURED_ROWS = 8, 64

_KEPT_SHARES = (0.25, 0.5, 1.0)  # of the change, which are tried for as long as they do better
_JUDGED_DRAFT_TOKENS = 3
_JUDGED_ANCHORS = 128  # of a reply

_FREE_SHARE = 0.5  # of the free memory, which leaves the KV cache room to grow
_COPIES = 8  # in fp32, of the layers: bases, values, gradients, two moments, their bases, and the products' operands
_BATCH_BYTES_PER_CHANNEL = 200_000  # of each layer


def round_bytes(spec: DFlashSpec) -> int:
    shapes = spec.tensor_shapes().values()
    by_token = sum(math.prod(shape) for shape in shapes if shape[0] in (spec.vocab_size, spec.draft_vocab_size))
    layers = sum(map(math.prod, shapes)) - by_token
    target_width = spec.feature_size // len(spec.taps)
    tables = (spec.vocab_size + spec.draft_vocab_size) * spec.stack.hidden_size + spec.draft_vocab_size * target_width
    batch = _BATCH_BYTES_PER_CHANNEL * spec.stack.hidden_size * spec.stack.num_layers
    return (_COPIES * layers + 3 * by_token + tables) * torch.float32.itemsize + batch


def require_round_memory(spec: DFlashSpec) -> None:
    if (needed := round_bytes(spec)) > _FREE_SHARE * (free := available_bytes()):
        raise InsufficientMemoryError(
            f"it needs {format_bytes(needed)} of memory, which is over half of the {format_bytes(free)} that are free"
        )


@dataclass(frozen=True)
class Checkpoint:
    """Where a round's progress is saved. The optimiser's state is not, as it is back within a few steps."""

    path: Path
    mark: str = ""  # of the weights that the round began with


@dataclass(frozen=True)
class Round:
    target: Target
    spec: DFlashSpec  # in split halves
    learned: Sequence[Sample]
    held_out: Sequence[Sample]
    passes: float  # over the learned ones
    is_wanted: Callable[[], bool]  # once it is true, it stays so until the next piece
    checkpoint: Checkpoint | None = None
    learns_tables: bool = False  # the drafter's own embedding and head

    def run(self, bases: dict[str, Tensor], token_ids: Tensor) -> Pieces[tuple[Win, dict[str, Tensor]] | None]:
        """With the new tensors, if they win."""
        ops = YieldingOps.fastest(self.target.ops, HOST)
        recipe = _RECIPE.for_blocks_of(self.spec.trained_tokens)
        start, values = self._begin(recipe, bases, token_ids)
        yield
        start, num_done = self._resume(start, values)
        tables = yield from Tables.read(self.target, ops, start)
        yield
        parameters = Parameters(self.target, self.spec, ops, start, values, tables)
        yield from self._descend(ops, parameters, recipe, num_done)
        if not (win := (yield from self._try(ops, parameters))):
            return None
        return win, (yield from parameters.checkpoint_in_pieces())

    def _begin(self, recipe: Recipe, bases: dict[str, Tensor], token_ids: Tensor) -> tuple[Start, dict[str, Tensor]]:
        measured = [_beginning(sample) for sample in self.learned[:: -(-len(self.learned) // _MEASURED_SAMPLES)]]
        has_tables = all(name in bases for name in OWN_TABLES)
        start, values = initial.begin(
            self.target, self.spec, recipe, self.learned, bases, token_ids, is_fitted=has_tables, measured=measured
        )
        frozen = [f"{name}.own" for name in OWN_TABLES if not self.learns_tables]
        return start, {name: tensor for name, tensor in values.items() if name not in frozen}

    def _resume(self, start: Start, values: dict[str, Tensor]) -> tuple[Start, int]:
        """With the steps that are done. A checkpoint that is damaged, or another round's, counts for nothing."""
        if not (self.checkpoint and self.checkpoint.path.exists()):
            return start, 0
        with suppress(TrainingError, ValueError, KeyError):
            groups, note = load_groups(self.checkpoint.path)
            mark, num_done = json.loads(note)
            if mark == self.checkpoint.mark and _shapes(groups["values"]) == _shapes(values):
                start = replace(start, scales=groups["scales"], common_ids=groups["ids"]["common_ids"])
                for name, tensor in values.items():
                    tensor.copy_(groups["values"][name])
                return start, num_done
        return start, 0

    def _descend(self, ops: YieldingOps, parameters: Parameters, recipe: Recipe, num_done: int) -> Pieces[None]:
        num_blocks = sum(count for _, count in recipe.blocks_per_batch)
        num_steps = math.ceil(self.passes * sum(len(sample.anchors) for sample in self.learned) / num_blocks)
        optimizer = Soap(parameters.values, recipe, ops, _WIDEST_BASIS)
        saved_at = time.monotonic()
        for step in range(num_done, num_steps):
            loss = yield from ops.attempt(partial(self._gradients, parameters, recipe, step), self.is_wanted)
            if not math.isfinite(loss):
                raise TrainingError(f"the loss is {loss}; check the target's weights")
            yield
            warmed = (optimizer.num_steps + 1) / _WARM_UP_STEPS
            yield from optimizer.step_in_pieces(min(1, warmed, (1 - step / num_steps) / _DECAY_SHARE))
            if self.checkpoint and (time.monotonic() >= saved_at + _SAVE_SECONDS or step == num_steps - 1):
                yield from _save(self.checkpoint, parameters, step + 1)
                saved_at = time.monotonic()

    def _gradients(self, parameters: Parameters, recipe: Recipe, step: int) -> float:
        for values in parameters.values.values():
            values.grad = None  # an attempt that was broken off has left some
        batch = examples.draw_batch(self.learned, recipe, parameters.window, step)
        with torch.enable_grad():
            return float(objective.add_gradients(parameters, batch, recipe, step))

    def _try(self, ops: YieldingOps, parameters: Parameters) -> Pieces[Win | None]:
        """A part of the change often does better than all of it. The parameters end as the winner."""
        yield
        learned = {name: values.detach().clone() for name, values in parameters.values.items()}
        right: dict[float, list[int]] = {}
        for share in (0, *_KEPT_SHARES):
            yield
            _keep_share(parameters, learned, share)
            right[share] = []
            for sample in self.held_out:
                right[share].append((yield from ops.attempt(partial(_count_right, parameters, sample), self.is_wanted)))
            if sum(right[share]) < max(map(sum, right.values())):
                break
        if win := judge(right.pop(0), right):
            _keep_share(parameters, learned, win.share)
        return win


def _beginning(sample: Sample) -> Sample:
    """Its reply's first rows, with no prompt."""
    rows = slice(sample.num_prompt_tokens, sample.num_prompt_tokens + _MEASURED_ROWS)
    return Sample(0, sample.tokens[rows], sample.read_states(rows).__getitem__)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _save(checkpoint: Checkpoint, parameters: Parameters, num_done: int) -> Pieces[None]:
    yield
    groups = {
        "values": {name: values.detach().to(STORED_DTYPE) for name, values in parameters.values.items()},
        "scales": parameters.start.scales,
        "ids": {"common_ids": parameters.start.common_ids},
    }
    yield from in_background(partial(save_groups, checkpoint.path, groups, json.dumps([checkpoint.mark, num_done])))


@torch.no_grad()
def _keep_share(parameters: Parameters, learned: dict[str, Tensor], share: float) -> None:
    """Every tensor has a base, so the values are the change."""
    for name, values in parameters.values.items():
        torch.mul(learned[name], share, out=values)


def _count_right(parameters: Parameters, sample: Sample) -> int:
    anchors = torch.tensor(sample.anchors[:: -(-len(sample.anchors) // _JUDGED_ANCHORS)])
    draft_tokens = min(_JUDGED_DRAFT_TOKENS, parameters.spec.trained_tokens)
    return sum(evaluation.count_right(parameters, sample, anchors, draft_tokens))
