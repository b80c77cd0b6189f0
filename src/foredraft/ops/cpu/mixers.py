"""Where rows meet earlier tokens, on the native kernels: attention, Gated DeltaNet and short convolutions."""

from typing import Any

from torch import Tensor

from foredraft.ops import _native
from foredraft.ops.cpu.arrays import as_array, new, optional_array
from foredraft.ops.int8_cache import head_size_of
from foredraft.ops.protocol import PLAIN_SCORING, ConvolutionWeights, DeltaWeights, HeadNorms, Scoring


class NativeCacheLayer:
    def __init__(self, kernels: _native.Kernels, keys: Tensor, values: Tensor) -> None:
        self._kernels = kernels
        self._cache = _native.Cache(as_array(keys), as_array(values))
        self._head_size = head_size_of(keys)
        self._kv_width = 2 * keys.shape[1] * self._head_size

    def store(self, qkv: Tensor, rotation: Tensor | None, norms: HeadNorms | None, slots: Any) -> None:
        self._kernels.rotate_and_store(
            as_array(qkv),
            optional_array(rotation),
            as_array(norms.query) if norms else None,
            optional_array(norms.key) if norms else None,
            norms.values if norms else False,
            norms.epsilon if norms else 0.0,
            self._cache,
            slots,
        )

    def rotate(self, queries: Tensor, rotation: Tensor | None, norms: HeadNorms | None) -> None:
        weight = as_array(norms.query) if norms else None
        epsilon = norms.epsilon if norms else 0.0
        self._kernels.rotate(as_array(queries), optional_array(rotation), weight, epsilon, self._head_size)

    def attend(
        self,
        qkv: Tensor,
        views: Any,
        scoring: Scoring = PLAIN_SCORING,
        *,
        queries_only: bool = False,
    ) -> Tensor:
        out = new(qkv.shape[0], qkv.shape[1] - (0 if queries_only else self._kv_width))
        sinks = optional_array(scoring.sinks)
        self._kernels.attend(as_array(qkv), queries_only, self._cache, views, scoring.scale, sinks, as_array(out))
        return out


class NativeDeltaRule:
    def __init__(self, kernels: _native.Kernels, weights: DeltaWeights) -> None:
        self._kernels = kernels
        self._width = weights.shape.output_size
        self._weights = _native.DeltaWeights(
            weights.shape.key_heads,
            weights.shape.key_size,
            as_array(weights.convolution),
            as_array(weights.decay_rates),
            as_array(weights.decay_bias),
            as_array(weights.norm.weight),
            weights.norm.epsilon,
        )

    def __call__(self, projected: Tensor, states: Tensor, histories: Tensor, plan: Any) -> Tensor:
        out = new(projected.shape[0], self._width)
        self._kernels.delta_rule(
            as_array(projected), self._weights, as_array(states), as_array(histories), plan, as_array(out)
        )
        return out


class NativeConvolution:
    def __init__(self, kernels: _native.Kernels, weights: ConvolutionWeights) -> None:
        self._kernels = kernels
        self._taps = as_array(weights.taps.contiguous())
        self._bias = optional_array(weights.bias)

    def __call__(self, projected: Tensor, states: Tensor, histories: Tensor, plan: Any) -> Tensor:
        out = new(projected.shape[0], self._taps.shape[1])
        self._kernels.short_convolution(
            as_array(projected), self._taps, self._bias, as_array(histories), plan, as_array(out)
        )
        return out
