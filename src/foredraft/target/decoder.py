"""The decoder whose output is the product's output."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy
import torch
from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.cache.recurrent import RecurrentPass
from foredraft.cache.shapes import Pages
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.packed_cache import PackedCache
from foredraft.checkpoints.remembered import remembered
from foredraft.checkpoints.weights import Weights, require_memory, weight_bytes
from foredraft.core.batch import Batch
from foredraft.core.errors import CheckpointError, OptionError
from foredraft.core.files import stamps
from foredraft.core.progress import showing_progress
from foredraft.layers.attention import PagedAttention
from foredraft.layers.low_rank import UpdatingLoader
from foredraft.layers.precision import Precision, report_conversions
from foredraft.layers.stack import Addends, Context
from foredraft.ops.device import HOST, put
from foredraft.ops.formats import Format
from foredraft.ops.int8_cache import MOST_SCALED_CHANNELS
from foredraft.ops.protocol import Floats, Ops, first_rows, run_directly
from foredraft.ranks.group import ALONE, Group, Mirrored, on_every_rank
from foredraft.target.adapting import adapt
from foredraft.target.spec import HEAD, TargetSpec
from foredraft.target.tensor_naming import check_weights, own_weights
from foredraft.vision.tower import VisionTower

_LEAST_REMEMBERED_TABLE = 1 << 24  # of its weights


@dataclass(frozen=True, slots=True)
class TargetOutput:
    hidden: Tensor  # [rows, hidden_size], after the final norm
    features: Tensor | None  # [rows, taps * hidden_size]
    logits: Tensor | None = None  # `device_logits(hidden)`, if the pass took that in


Images = dict[int, Floats]
"""By row: the states [1 + DeepStack's layers, hidden_size] that take a placeholder's place."""


class Target(Mirrored):
    def __init__(
        self,
        ops: Ops,
        checkpoint: Checkpoint,
        spec: TargetSpec,
        precision: str = "auto",
        group: Group = ALONE,
        *,
        kv_cache_dtype: str = "auto",
    ) -> None:
        if kv_cache_dtype == "int8":
            _check_int8_cache(ops, spec)
        self.weights = weights = own_weights(checkpoint, spec)
        spec = spec.as_stored(weights)
        updates = adapt(weights, spec, checkpoint.adapter) if checkpoint.adapter else {}
        check_weights(weights, spec, warns=group.rank == 0)
        self.vision = VisionTower(checkpoint, spec.vision, weights, ops.device) if spec.vision else None
        own_head = not spec.tied or (HEAD in weights and not _repeats_embedding(weights, spec))
        shapes = spec.tensor_shapes(own_head=own_head)
        tables = {spec.embedding_name, HEAD, *spec.outline.tables}
        lookups = tables - {HEAD if own_head else spec.embedding_name}
        chosen = replace(weights.precision(precision, ops.formats), lookups=lookups)
        self.format = chosen.format  # of most weights
        self.formats = weights.formats(shapes, chosen, tables)  # by tensor
        self.formats.setdefault(HEAD, self.formats[spec.embedding_name])
        self.weight_bytes = weight_bytes(shapes, self.formats)  # of all ranks
        require_memory(spec.name, shapes, self.formats, ops.device, group.size)
        if group.rank == 0:
            report_conversions(spec.name, shapes, weights.stored_format, self.formats)

        self.ops = ops
        self.spec = spec
        self.group = group
        adapter = checkpoint.adapter
        self.files = [*dict.fromkeys([*weights.files, *([adapter.path] if adapter else [])])]
        recipe = str(self.format), adapter and adapter.plan
        cache = PackedCache(ops, weights, shapes, self.formats, group, recipe=recipe)
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if len(shape) > 1}
        progress = showing_progress("Loading the weights", sum(sizes.values()), shown=group.rank == 0)
        with progress as advance, cache.packing() as packing:
            load = UpdatingLoader(
                updates, ops, weights, chosen, group, packing, lambda name: advance(sizes.pop(name, 0))
            )
            self.embedding = load.table(spec.embedding_name, spec.vocab_size, spec.hidden_size)
            self.head = load.table(HEAD, spec.vocab_size, spec.hidden_size) if own_head else self.embedding
            self.embedding = load.updated_table(spec.embedding_name, self.embedding)
            self.head = load.updated_table(HEAD, self.head)
            self.stack = spec.build(load)
        weights.release()
        self.cached_as = cache.kept_as
        self.cache_shape = load.outline.cache_shape(self.format)  # of one rank
        if kv_cache_dtype == "int8":
            self.cache_shape = replace(self.cache_shape, dtype=torch.int8)
        self._rotaries = tuple(load.outline.rotaries)
        self._masks = tuple(load.outline.masks)

    @property
    def mirrored(self) -> list[Mirrored]:
        tables = [] if self.head is self.embedding else [self.head]
        return [each for each in (self, self.embedding, *tables) if isinstance(each, Mirrored)]

    @on_every_rank
    def new_cache(self, num_pages: int, num_seats: int, num_frames: int | None = None) -> ModelCache:
        return ModelCache(self.ops, self.cache_shape, num_pages, num_seats, self.group, num_frames)

    def forward(
        self, batch: Batch, cache: ModelCache, taps: Sequence[int] = (), wants_logits: bool = False
    ) -> TargetOutput:
        """With `wants_logits`, a CPU's pass of one row takes in the head.

        That spares Python one start from cold caches, which costs more than copying one row's logits.
        """
        with_head = wants_logits and len(batch.tokens) == 1 and self.group.size == 1 and self.ops.device == HOST
        return self._forward(batch, _images(batch, 0), cache, tuple(taps), with_head)

    def embed(self, batch: Batch, ahead: int) -> Tensor:
        """The rows' tokens, with images in their placeholders' place. A row's token lies `ahead` of its index."""
        return self._embed(batch.tokens, _images(batch, ahead))[0]

    def device_logits(self, hidden: Tensor) -> Tensor:
        return self.stack.logits(self.ops, self.head(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        """On the host, and checked."""
        logits = self.device_logits(hidden).cpu()
        self.check_peak(logits.numpy().max())
        return logits

    def check_peak(self, largest_logit: float) -> None:
        self.group.check()  # on a GPU, a sum that lost a rank gives numbers and no error
        if not math.isfinite(largest_logit):
            overflows = self.format is Format.FP16 and self.ops.device != HOST  # a CPU multiplies in fp32
            cause = "they overflow fp16, so use --weights bf16" if overflows else "its weights are damaged"
            raise CheckpointError(f"{self.spec.name} gives logits that are not finite; {cause}")

    @on_every_rank
    def _forward(
        self, batch: Batch, images: Images, cache: ModelCache, taps: tuple[int, ...], with_head: bool
    ) -> TargetOutput:
        rotations = {rotary: rotary.on_axes(batch.positions) for rotary in self._rotaries}
        attention = PagedAttention.plan(self.ops, batch, cache.kv, rotations, self._masks)
        embedded, addends = self._embed(batch.tokens, images)
        looked_up = self.stack.layer_inputs.look_up(batch, list(images)) if self.stack.layer_inputs else None
        recurrence = cache.recurrent.begin(batch) if cache.recurrent else None
        replay = run_directly if addends or (recurrence and recurrence.continued) else cache.replay  # of no fixed size
        hidden, *others = replay(self._layers, embedded, looked_up, attention, taps, recurrence, addends, with_head)
        logits = others.pop(0) if with_head else None
        if recurrence and recurrence.tentative_rows is not None:
            recurrence.states.hold(others.pop())
        num_rows = len(batch.tokens)
        return TargetOutput(first_rows(hidden, num_rows), first_rows(others[0], num_rows) if taps else None, logits)

    def _layers(
        self,
        embedded: Tensor,
        looked_up: Tensor | None,
        attention: PagedAttention,
        taps: Sequence[int],
        recurrence: RecurrentPass | None,
        addends: Addends | None,
        with_head: bool,
    ) -> list[Tensor]:
        context = Context(self.ops, attention, recurrence)
        if self.stack.layer_inputs and looked_up is not None:
            context = replace(context, layer_inputs=self.stack.layer_inputs(embedded, looked_up, context))
        hidden, tapped = self.stack(embedded, context, taps, addends)
        outputs = [hidden]
        if with_head:
            outputs.append(self.device_logits(hidden))
        if taps:
            outputs.append(self.ops.join(tapped))
        return outputs + (recurrence.kept() if recurrence else [])

    def _embed(self, tokens: Sequence[int], images: Images) -> tuple[Tensor, Addends | None]:
        embedded = self.embedding.rows(tokens)
        if self.stack.embedding_scale != 1:
            embedded = self.ops.multiply_by(embedded, self.stack.embedding_scale)
        if not images:
            return embedded, None
        rows = put(torch.tensor(list(images)), self.ops.device)
        first, *later = put(torch.from_numpy(numpy.stack(list(images.values()), axis=1)), self.ops.device)
        embedded[rows] = first
        return embedded, Addends(rows, later) if later else None


def _check_int8_cache(ops: Ops, spec: TargetSpec) -> None:
    if not ops.has_int8_cache:
        raise OptionError(
            f"{ops.description} has no 8-bit cache; use --kv-cache-dtype auto, or the slower --backend torch"
        )
    if any(isinstance(state, Pages) and state.head_size > MOST_SCALED_CHANNELS for state in spec.outline.states):
        raise OptionError(
            f"an 8-bit cache has heads of at most {MOST_SCALED_CHANNELS} channels, and {spec.name} has wider ones; "
            "use --kv-cache-dtype auto"
        )


def _repeats_embedding(weights: Weights, spec: TargetSpec) -> bool:
    """Whether the stored head does. Finding that out reads both tables."""
    compare = partial(weights.are_equal, HEAD, spec.embedding_name)
    if spec.vocab_size * spec.hidden_size < _LEAST_REMEMBERED_TABLE:
        return compare()
    return bool(remembered(["repeats its embedding", stamps(weights.files)], compare, spec.name))


def _images(batch: Batch, ahead: int) -> Images:
    return {
        row: states
        for span, (start, end) in zip(batch.spans, itertools.pairwise(batch.row_starts), strict=True)
        if span.timeline.images
        for row in range(start, end)
        if (states := span.timeline.image_states(batch.indices[row] + ahead)) is not None
    }


def require_least_memory(ops: Ops, spec: TargetSpec, precision: str, num_ranks: int = 1) -> None:
    """The least that a model can need is known from its config, which spares a hopeless download."""
    if spec.is_gguf:  # it is here already, and its tensors will tell exactly
        return
    stored = spec.quantisation.format if spec.quantisation else Format.BF16
    shapes = spec.tensor_shapes(own_head=not spec.tied)
    quantised = spec.outline.read_shares if stored is Format.MXFP4 else shapes  # MXFP4 is for experts alone
    chosen = Precision.chosen(precision, {stored: 1}, ops.formats)
    formats = dict.fromkeys(shapes, chosen.format) | dict.fromkeys(quantised, chosen.kept.get(stored, chosen.format))
    require_memory(spec.name, shapes, formats, ops.device, 1 if ops.device == HOST else num_ranks)
