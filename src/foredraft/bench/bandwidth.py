"""How fast this machine reads memory, and how much of it a decoding step must read."""

import statistics
import timeit
from collections.abc import Callable

import torch

from foredraft.core.memory import Region
from foredraft.engine.planning.build import weight_bytes_read
from foredraft.ops.device import HOST, free_bytes
from foredraft.ops.protocol import Ops
from foredraft.ops.weight import Weight
from foredraft.target.decoder import Target

_READ_BYTES = 1 << 29  # far more than a processor's caches hold
_ROW = 4096
_TRIALS = 9


def readers(ops: Ops) -> tuple[int, list[Callable[[], object]]]:
    """A number of bytes, and ways to read them with all threads. The fastest sets the limit."""
    on_host = ops.device == HOST
    num_bytes = max(1, min(_READ_BYTES * (1 if on_host else 8), free_bytes(ops.device) // 8) >> 20) << 20
    if not on_host:
        numbers = torch.ones(num_bytes // 4, device=ops.device)
        return num_bytes, [lambda: numbers.sum().item(), lambda: numbers.view(-1, _ROW).mv(numbers[:_ROW])[0].item()]
    numbers = Region(num_bytes, huge_pages=True).bytes.view(torch.float32).fill_(1)
    matrix, row = numbers.view(-1, _ROW), torch.ones(1, _ROW)
    product = ops.pack([Weight.of(matrix)])
    return num_bytes, [numbers.sum, lambda: matrix.mv(row[0]), lambda: product(row)]


def measure_bandwidth(ops: Ops) -> float:
    """In bytes per second."""
    num_bytes, ways = readers(ops)
    return num_bytes / min(statistics.median(timeit.repeat(way, number=1, repeat=_TRIALS)) for way in ways)


def step_bytes(target: Target, context: float = 0) -> float:
    """The weights that one token meets, its recurrent state, and the keys and values of `context` tokens."""
    shape = target.cache_shape
    total = sum(weight_bytes_read(target).values())
    total += target.group.size * (shape.seat_bytes + shape.context_bytes(context))
    return total if target.ops.device == HOST else total / target.group.size  # each GPU has a memory of its own
