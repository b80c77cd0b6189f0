"""The PyTorch twin of every kernel."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.core.batch import PAGE_SIZE, Visibility, pages_for
from foredraft.ops import int8_cache
from foredraft.ops.convolution import TorchConvolution
from foredraft.ops.delta import TorchDeltaRule
from foredraft.ops.device import HOST, put
from foredraft.ops.formats import BLOCK_FORMATS, COMMON_FORMATS, Format, rounded_inputs
from foredraft.ops.groups import in_stored_order
from foredraft.ops.gumbel import gumbel
from foredraft.ops.protocol import (
    PLAIN_SCORING,
    SILU,
    CacheLayer,
    ConvolutionWeights,
    DeltaWeights,
    DeviceRace,
    Expert,
    Experts,
    Floats,
    Gate,
    HeadNorms,
    Ids,
    Keys,
    Linear,
    Norm,
    Recurrence,
    Replay,
    Result,
    Routing,
    Scan,
    Scoring,
    run_directly,
)
from foredraft.ops.rowwise import TorchRowwise, gated, rms_norm
from foredraft.ops.weight import Weight

_WIDENED_ELEMENTS = 1 << 19  # weights are widened in blocks that stay in the processor's cache
_WIDENED_ELEMENTS_ON_A_GPU = 1 << 25
_NARROW_FLOATS = {"cuda": (Format.FP16, Format.FP8), "mps": (Format.FP16,)}


def rotate_heads(
    qkv: Tensor, rotation: Tensor | None, norms: HeadNorms | None, kv_heads: int, head_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Split rows into queries, keys and values of shape [rows, heads, head_size], normed, and rotate the first two."""
    heads = qkv.unflatten(1, (-1, head_size))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms is not None:
        queries = rms_norm(queries, norms.query, norms.epsilon)
        keys = keys if norms.key is None else rms_norm(keys, norms.key, norms.epsilon)
        values = rms_norm(values, 1.0, norms.epsilon) if norms.values else values
    if rotation is None:
        return queries, keys, values
    cosine, sine = rotation[:, None].chunk(2, dim=-1)

    def rotate(vectors: Tensor) -> Tensor:
        x, y, rest = vectors.tensor_split([rotation.shape[1] // 2, rotation.shape[1]], dim=-1)
        return torch.cat([x * cosine - y * sine, y * cosine + x * sine, rest], dim=-1)

    return rotate(queries), rotate(keys), values


@dataclass(frozen=True)
class TorchLinear:
    weights: Sequence[Weight]
    biases: Sequence[Tensor] | None
    norm: Norm | None
    gate: Gate | None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.norm is not None:
            inputs = rms_norm(inputs, self.norm.weight, self.norm.epsilon)
        parts = [_multiply(inputs, weight) for weight in self.weights]
        if self.biases is not None:
            parts = [part + bias for part, bias in zip(parts, self.biases, strict=True)]
        return gated(parts[1], parts[0], self.gate) if self.gate else _side_by_side(parts)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return residual + self(inputs)

    def rows(self, ids: Sequence[int]) -> Tensor:
        (weight,) = self.weights
        return weight.rows(list(ids)).floats()


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _multiply(inputs: Tensor, weight: Weight) -> Tensor:
    on_host = inputs.device == HOST
    if weight.format is Format.FP32:
        return functional.linear(inputs, weight.values)
    if not weight.format.is_quantised and not on_host:
        return functional.linear(inputs.to(weight.format.dtype), weight.values).float()
    if weight.order is not None:
        inputs = in_stored_order(inputs, weight.order)
        weight = replace(weight, depth=weight.stored_depth, order=None)
    if weight.format.rounds_inputs:
        inputs = rounded_inputs(inputs, weight.format)
    step = max(1, (_WIDENED_ELEMENTS if on_host else _WIDENED_ELEMENTS_ON_A_GPU) // weight.depth)
    starts = range(0, weight.num_rows, step)
    blocks = [weight] if len(starts) == 1 else (weight.rows(slice(start, start + step)) for start in starts)
    return _side_by_side([functional.linear(inputs, block.floats()) for block in blocks])


@dataclass(frozen=True)
class TorchExperts:
    mlps: Sequence[tuple[Linear, Linear]]
    routing: Routing

    def add_to(self, residual: Tensor, inputs: Tensor, scores: Tensor) -> Tensor:
        weights, chosen = self.routing.choose(scores)
        for expert in chosen.unique().tolist():
            gate_up, down = self.mlps[expert]
            rows, ranks = torch.where(chosen == expert)
            residual.index_add_(0, rows, weights[rows, ranks, None] * down(gate_up(inputs[rows])))
        return residual


@dataclass(frozen=True)
class _RequestView:
    rows: slice
    pages: Tensor  # [pages]
    visible: Tensor  # bool [rows, entries]


@dataclass(frozen=True)
class TorchCacheLayer:
    keys: Tensor
    values: Tensor

    def store(self, qkv: Tensor, rotation: Tensor | None, norms: HeadNorms | None, slots: object) -> None:
        kv_heads, head_size = self.keys.shape[1], int8_cache.head_size_of(self.keys)
        queries, keys, values = rotate_heads(qkv, rotation, norms, kv_heads, head_size)
        qkv.copy_(torch.cat([queries, keys, values], dim=1).flatten(1))
        if self.keys.dtype == torch.int8:
            keys, values = int8_cache.encoded(keys, values)
        pages, offsets = cast(tuple[Tensor, Tensor], slots)
        self.keys[pages, :, :, offsets] = keys.to(self.keys.dtype)
        self.values[pages, :, offsets, :head_size] = values.to(self.values.dtype)

    def rotate(self, queries: Tensor, rotation: Tensor | None, norms: HeadNorms | None) -> None:
        queries.copy_(rotate_heads(queries, rotation, norms, 0, int8_cache.head_size_of(self.keys))[0].flatten(1))

    def attend(
        self,
        qkv: Tensor,
        views: object,
        scoring: Scoring = PLAIN_SCORING,
        *,
        queries_only: bool = False,
    ) -> Tensor:
        kv_heads, head_size = self.keys.shape[1], int8_cache.head_size_of(self.keys)
        queries = qkv.unflatten(1, (-1, head_size))[:, : None if queries_only else -2 * kv_heads].transpose(0, 1)
        if self.keys.dtype == torch.int8:
            queries = int8_cache.mixed(queries) / int8_cache.growth(head_size)
        attended = []
        for view in cast(list[_RequestView], views):
            entries = view.visible.shape[1]
            keys = self.keys[view.pages].permute(1, 0, 3, 2).flatten(1, 2)[:, :entries]
            values = self.values[view.pages].transpose(0, 1).flatten(1, 2)[:, :entries, :head_size]
            if self.keys.dtype == torch.int8:
                keys, values = int8_cache.decoded(keys, values)
            heads = attention(queries[:, view.rows], keys.float(), values.float(), view.visible, scoring)
            attended.append(heads.transpose(0, 1).flatten(1))
        return torch.cat(attended)


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """For [heads, rows or entries, head_size], where `visible` is bool [rows, entries]."""
    mask = visible
    if scoring.sinks is not None:  # an entry of zeros, whose score comes from the mask alone
        keys = functional.pad(keys, (0, 0, 0, 1))
        values = functional.pad(values, (0, 0, 0, 1))
        hidden = torch.where(visible, 0.0, -torch.inf).expand(len(queries), -1, -1)
        mask = torch.cat([hidden, scoring.sinks[:, None, None].expand(-1, len(visible), 1)], dim=2)[None]
    return functional.scaled_dot_product_attention(
        queries[None], keys[None], values[None], mask, scale=scoring.scale, enable_gqa=True
    )[0]


class TorchOps(TorchRowwise):
    draft_precision = "auto"
    has_int8_cache = True
    num_first_runs = 0

    def __init__(self, device: torch.device = HOST) -> None:
        self.device = device
        self.description = "torch" if device == HOST else f"torch ({device})"
        self.formats: Collection[Format] = (*COMMON_FORMATS, *BLOCK_FORMATS, *_NARROW_FLOATS.get(device.type, ()))
        self.device_race: DeviceRace | None = None

    def pack(
        self,
        weights: Sequence[Weight],
        *,
        biases: Sequence[Tensor] | None = None,
        norm: Norm | None = None,
        gate: Gate | None = None,
    ) -> Linear:
        def kept(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, copy=True)  # a copy lets go of the mapped checkpoint file

        matrices = [weight.within(self.formats, ordered=True).copied_to(self.device) for weight in weights]
        return TorchLinear(matrices, biases and [kept(bias) for bias in biases], norm, gate)

    def pack_experts(self, source: Callable[[int], Expert], routing: Routing, gate: Gate = SILU) -> Experts:
        mlps = []
        for expert in map(source, range(routing.num_experts)):
            gate_up = self.pack([expert.gate, expert.up], biases=expert.biases and expert.biases[:2], gate=gate)
            mlps.append((gate_up, self.pack([expert.down], biases=expert.biases and expert.biases[2:])))
        return TorchExperts(mlps, routing)

    def delta_rule(self, weights: DeltaWeights) -> Recurrence:
        return TorchDeltaRule(weights)

    def short_convolution(self, weights: ConvolutionWeights) -> Recurrence:
        return TorchConvolution(weights)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def rounded_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return self.matmul(left, right)

    def cache_layer(self, keys: Tensor, values: Tensor) -> CacheLayer:
        return TorchCacheLayer(keys, values)

    def plan_slots(self, slots: Sequence[int]) -> object:
        numbers = put(torch.tensor(slots), self.device)
        return numbers // PAGE_SIZE, numbers % PAGE_SIZE

    def plan_views(self, visibility: Visibility) -> object:
        views = []
        for request, pages in enumerate(visibility.pages):
            rows = slice(*visibility.row_starts[request : request + 2])
            begins, ends, branches = visibility.begins[rows], visibility.ends[rows], visibility.branches[rows]
            entries = torch.arange(max(ends + [branch[-1] + 1 for branch in branches if branch]))
            visible = (entries >= torch.tensor(begins)[:, None]) & (entries < torch.tensor(ends)[:, None])
            for row, branch in enumerate(branches):
                if branch:
                    visible[row, list(branch)] = True
            table = torch.tensor(pages[: pages_for(len(entries))])
            views.append(_RequestView(rows, put(table, self.device), put(visible, self.device)))
        return views

    def plan_scan(self, scan: Scan) -> object:
        return scan

    def replay(self) -> Replay:
        return run_directly

    def in_team(self, function: Callable[[], Result]) -> Result:
        return function()

    def seconds_in_kernels(self) -> float | None:
        return None

    def race(self, scores: Floats, token_ids: Ids, keys: Keys) -> list[int]:
        return list((scores + gumbel(keys[:, None], token_ids)).argmax(1).tolist())

    def best(self, logits: Floats, count: int) -> tuple[Ids, Floats]:
        chances, columns = torch.from_numpy(logits).softmax(1).topk(count)
        return columns.numpy(), chances.numpy()
