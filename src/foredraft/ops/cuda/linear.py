"""Linear layers and experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from foredraft.ops.cuda.product import FORMATS, Grouping, Placed, grouped_times, placed, times
from foredraft.ops.cuda.rowwise import finished, normed
from foredraft.ops.device import put
from foredraft.ops.formats import Format
from foredraft.ops.groups import NO_INPUT, in_input_order, in_stored_order
from foredraft.ops.protocol import Expert, Gate, Norm, Routing
from foredraft.ops.weight import Weight


class CudaLinear:
    def __init__(
        self,
        device: torch.device,
        weights: Sequence[Weight],
        biases: Sequence[Tensor] | None,
        norm: Norm | None,
        gate: Gate | None,
    ) -> None:
        matrices = _joined_by_format(weights)
        self._matrices = [placed(matrix, device) for matrix in matrices]
        self._orders = [None if matrix.order is None else matrix.order.to(device) for matrix in matrices]
        self._depth = matrices[0].depth
        self._bias = None if biases is None else torch.cat(list(biases)).to(device)
        self._dtype = _input_dtype(self._matrices)
        self._device = device
        self._norm = norm
        self._gate = gate

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._times(inputs, None)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return self._times(inputs, residual)

    def rows(self, ids: Sequence[int]) -> Tensor:
        (matrix,) = self._matrices
        (order,) = self._orders
        stored = matrix.rows(put(torch.tensor(ids), self._device)).floats()
        return (stored if order is None else in_input_order(stored, order, self._depth)).contiguous()

    def _times(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        if self._norm:
            inputs = normed(inputs, self._norm, self._dtype)
        each = [(in_stored_order(inputs, order), own) for order, own in zip(self._orders, self._matrices, strict=True)]
        if len(each) == 1:
            return times(*each[0], self._bias, residual, self._gate)
        return finished(_side_by_side([times(*operands) for operands in each]), self._bias, residual, self._gate)


@dataclass(frozen=True)
class _Stack:
    """One matrix of each expert."""

    matrices: Placed
    orders: Tensor | None  # int64 [experts, stored depth], in which the inputs' width stands for padding

    def times(self, inputs: Tensor, biases: Tensor | None, grouping: Grouping, chosen: Tensor) -> Tensor:
        if self.orders is not None:
            by_choice = functional.pad(inputs, (0, 1))[:, None].expand(-1, chosen.numel() // len(inputs), -1)
            inputs = by_choice.flatten(0, 1).gather(1, self.orders[chosen.flatten()])
        return grouped_times(inputs, self.matrices, biases, grouping)


class CudaExperts:
    """No shape depends on the routing, and nothing is read back, so a graph can hold it."""

    def __init__(self, device: torch.device, source: Callable[[int], Expert], routing: Routing, gate: Gate) -> None:
        experts = [source(number) for number in range(routing.num_experts)]
        self._gate_up = _stacks([[expert.gate for expert in experts], [expert.up for expert in experts]], device)
        (self._down,) = _stacks([[expert.down for expert in experts]], device)
        self._gate_up_biases: Sequence[Tensor | None] = [None] * len(self._gate_up)
        self._down_biases: Tensor | None = None
        if any(expert.biases for expert in experts):
            biases = torch.stack([torch.cat(list(expert.biases or ())) for expert in experts])
            widths = [stack.matrices.num_rows for stack in (*self._gate_up, self._down)]
            on_device = [part.contiguous().to(device) for part in biases.split(widths, dim=1)]
            self._gate_up_biases = on_device[:-1]
            self._down_biases = on_device[-1]
        self._numbers = torch.arange(routing.num_experts + 1).to(device)
        self._routing = routing
        self._gate = gate

    def add_to(self, residual: Tensor, inputs: Tensor, scores: Tensor) -> Tensor:
        weights, chosen = self._routing.choose(scores)
        experts, order = chosen.flatten().sort()
        grouping = Grouping(order, torch.searchsorted(experts, self._numbers))
        products = [
            stack.times(inputs, biases, grouping, chosen)
            for stack, biases in zip(self._gate_up, self._gate_up_biases, strict=True)
        ]
        hidden = finished(_side_by_side(products), None, None, self._gate, self._down.matrices.format.dtype)
        outputs = self._down.times(hidden, self._down_biases, grouping, chosen)
        return residual + (outputs.view(*chosen.shape, -1) * weights[:, :, None]).sum(1)


def _joined_by_format(weights: Sequence[Weight]) -> list[Weight]:
    """Neighbours of one format and order take one product."""
    return [Weight.joined(run) for run in Weight.runs(weight.within(FORMATS, ordered=True) for weight in weights)]


def _stacks(kinds: Sequence[Sequence[Weight]], device: torch.device) -> list[_Stack]:
    """From all experts' matrices of each kind, which read one input."""
    alike = [_in_one_format(matrices) for matrices in kinds]
    if all(matrix.order is None for matrices in alike for matrix in matrices):
        return [_Stack(placed(stack, device), None) for stack in _joined_by_format(list(map(_stacked, alike)))]
    return [_ordered_stack(matrices, device) for matrices in alike]


def _in_one_format(matrices: Sequence[Weight]) -> list[Weight]:
    formats = {matrix.format for matrix in matrices}
    if len(formats) == 1:
        return [matrix.within(FORMATS, ordered=True) for matrix in matrices]
    # An FP8 checkpoint may leave some experts in bf16.
    return [matrix.to(Format.BF16 if formats <= {Format.FP8, Format.BF16} else Format.FP32) for matrix in matrices]


def _ordered_stack(matrices: Sequence[Weight], device: torch.device) -> _Stack:
    """Each expert may have an order of its own, and with it a number of blocks. All are padded to the most."""
    orders = pad_sequence([matrix.full_order() for matrix in matrices], batch_first=True, padding_value=NO_INPUT)
    width = max(matrix.values.shape[-1] for matrix in matrices)

    def padded(matrix: Weight) -> Weight:
        values = functional.pad(matrix.values, (0, width - matrix.values.shape[-1]))
        return replace(matrix, depth=orders.shape[1], values=values, order=None)

    stack = placed(_stacked([padded(matrix) for matrix in matrices]), device)
    return _Stack(stack, (orders.long() % (matrices[0].depth + 1)).to(device))


def _stacked(matrices: Sequence[Weight]) -> Weight:
    return Weight.joined(matrices).rearranged(lambda tensor: torch.unflatten(tensor, 0, (len(matrices), -1)))


def _input_dtype(matrices: Sequence[Placed]) -> torch.dtype:
    """One that loses nothing that any of the products would read."""
    dtypes = {matrix.format.dtype for matrix in matrices}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _side_by_side(products: list[Tensor]) -> Tensor:
    return products[0] if len(products) == 1 else torch.cat(products, dim=1)
