"""The `Ops` of a GPU. What works on the host's arrays, and plain arithmetic on rows, is the reference's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foredraft.core.batch import Visibility
from foredraft.ops.cuda import plans, views
from foredraft.ops.cuda.attention import CudaCacheLayer
from foredraft.ops.cuda.convolution import CudaConvolution
from foredraft.ops.cuda.delta import CudaDeltaRule
from foredraft.ops.cuda.graphs import CudaCapture, Graphs
from foredraft.ops.cuda.launch import INTERPRETED
from foredraft.ops.cuda.linear import CudaExperts, CudaLinear
from foredraft.ops.cuda.product import FORMATS
from foredraft.ops.cuda.race import race
from foredraft.ops.cuda.rowwise import normed
from foredraft.ops.protocol import (
    SILU,
    CacheLayer,
    ConvolutionWeights,
    DeltaWeights,
    Expert,
    Experts,
    Gate,
    Linear,
    Norm,
    Recurrence,
    Replay,
    Routing,
    Scan,
)
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight


class CudaOps(TorchOps):
    has_int8_cache = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.description = f"cuda ({'interpreted' if INTERPRETED else torch.cuda.get_device_name(device)})"
        self.formats = FORMATS
        self.device_race = race
        self._capture = CudaCapture(device) if device.type == "cuda" else None

    def pack(
        self,
        weights: Sequence[Weight],
        *,
        biases: Sequence[Tensor] | None = None,
        norm: Norm | None = None,
        gate: Gate | None = None,
    ) -> Linear:
        return CudaLinear(self.device, weights, biases, norm, gate)

    def pack_experts(self, source: Callable[[int], Expert], routing: Routing, gate: Gate = SILU) -> Experts:
        return CudaExperts(self.device, source, routing, gate)

    def delta_rule(self, weights: DeltaWeights) -> Recurrence:
        return CudaDeltaRule(weights)

    def short_convolution(self, weights: ConvolutionWeights) -> Recurrence:
        return CudaConvolution(weights)

    def norm(self, inputs: Tensor, norm: Norm) -> Tensor:
        return normed(inputs, norm)

    def add_norm(self, residual: Tensor, inputs: Tensor, norm: Norm) -> Tensor:
        return normed(inputs, norm, residual=residual)

    def cache_layer(self, keys: Tensor, values: Tensor) -> CacheLayer:
        return CudaCacheLayer(keys, values)

    def plan_slots(self, slots: Sequence[int]) -> object:
        return plans.plan_slots(slots, self.device)

    def plan_views(self, visibility: Visibility) -> object:
        return views.plan_views(visibility, self.device)

    def plan_scan(self, scan: Scan) -> object:
        return plans.plan_scan(scan, self.device)

    def replay(self) -> Replay:
        return Graphs(self._capture, self._count_first_run)

    def _count_first_run(self) -> None:
        self.num_first_runs += 1
