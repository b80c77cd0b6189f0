"""Tries every kernel against its twin, once for each GPU, PyTorch, Triton and version of the kernels."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
from torch import Tensor

from foredraft.core.batch import CONTEXT, PAGE_SIZE, Batch, Span, chain_parents
from foredraft.core.cache_entries import CacheEntry, Kind
from foredraft.ops.formats import Format
from foredraft.ops.protocol import (
    GELU,
    SILU,
    CacheLayer,
    ConvolutionWeights,
    DeltaShape,
    DeltaWeights,
    Expert,
    Gate,
    HeadNorms,
    Norm,
    Ops,
    Routing,
    Scan,
    Scoring,
)
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight

_TOLERANCE = 0.04  # of a result's largest number: room for bf16 operands, and none for a wrong index
_ROWS = 70
_SIZE = 64
_TREE = [*chain_parents(_ROWS - 3), _ROWS - 4, _ROWS - 4, _ROWS - 2]
_SCAN = Scan([1], [0, 5], [2], [CONTEXT, 0, 1, 1, 3])
_CLAMPED = Gate("clamped", slope=1.7, limit=1.0)

Noise = Callable[..., Tensor]


def fault_of(ops: Ops) -> str | None:
    """What is wrong with the kernels, as the end of a sentence about them."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    setting = repr((ops.description, torch.__version__, triton.__version__, sources))
    mark = CacheEntry(Kind.ANSWER, ["sound kernels", setting], "")
    if mark.use():
        return None
    for name, trial in _TRIALS.items():
        expected = run_trial(trial, TorchOps())
        try:
            found = run_trial(trial, ops)
        except Exception as error:  # a compiler, a driver or a kernel may fail in any way
            reason = (str(error).strip().splitlines() or [""])[-1]
            return f"do not compile or run ({name}: {type(error).__name__}: {reason})"
        if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            return f"differ from their PyTorch twins ({name})"
    with suppress(OSError):
        mark.create()
    return None


def run_trial(trial: Callable[[Ops, Noise], Tensor], ops: Ops) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return trial(ops, lambda *size: torch.randn(size, generator=generator).to(ops.device)).cpu().double()


def _weight(format: Format, noise: Noise) -> Weight:
    numbers = noise(_SIZE, _SIZE).cpu() / 8
    if format is Format.FP8:
        return Weight.of_fp8((64 * numbers).to(format.value_dtype), torch.full((1, 1), 1 / 64), (_SIZE, _SIZE))
    if format is Format.MXFP4:
        blocks = numbers.view(torch.uint8)[:, : 2 * _SIZE : 4].reshape(_SIZE, 2, -1)  # low bytes, which are any
        return Weight.of_mxfp4(blocks, 122 + blocks[..., 0] % 2)
    return Weight.of(numbers).to(format)


def _linear(format: Format, gate: Gate, ops: Ops, noise: Noise) -> Tensor:
    weights = [_weight(format, noise) for _ in range(3)]
    first = ops.pack(weights[:2], biases=list(noise(2, _SIZE)), norm=Norm(noise(_SIZE), 1e-6), gate=gate)
    return ops.pack(weights[2:]).add_to(noise(_ROWS, _SIZE), first(noise(_ROWS, _SIZE)))


def _experts(format: Format, gate: Gate, ops: Ops, noise: Noise, *, biased: bool) -> Tensor:
    def expert(_: int) -> Expert:
        gates, up, down = (_weight(format, noise) for _ in range(3))
        return Expert(gates, up, down, list(noise(3, _SIZE)) if biased else None)

    experts = ops.pack_experts(expert, Routing(5, 2, True), gate)
    return experts.add_to(noise(_ROWS, _SIZE) / 8, noise(_ROWS, _SIZE), noise(_ROWS, 5))


def _added_norm(ops: Ops, noise: Noise) -> Tensor:
    return ops.add_norm(noise(_ROWS, _SIZE), 3 * noise(_ROWS, _SIZE), Norm(noise(_SIZE), 1e-6))


def _pages(ops: Ops, noise: Noise) -> tuple[CacheLayer, object, object]:
    """A layer with some context, and the slots and views of a tree behind it."""
    layer = ops.cache_layer(noise(3, 2, _SIZE, PAGE_SIZE).bfloat16(), noise(3, 2, PAGE_SIZE, _SIZE).bfloat16())
    batch = Batch.of([Span(0, range(_ROWS), _TREE, 9, [2, 0, 1])])
    return layer, ops.plan_slots(batch.slots), ops.plan_views(batch.visibility())


def _attention(ops: Ops, noise: Noise) -> Tensor:
    layer, slots, views = _pages(ops, noise)
    qkv = noise(_ROWS, 8 * _SIZE)
    layer.store(qkv, noise(_ROWS, _SIZE) / 2, HeadNorms(noise(_SIZE), noise(_SIZE), 1e-6), slots)
    return layer.attend(qkv, views)


def _shared_attention(ops: Ops, noise: Noise) -> Tensor:
    """One layer stores unrotated keys and normed values. Another attends over them, with sinks and its own scale."""
    layer, slots, views = _pages(ops, noise)
    layer.store(3 * noise(_ROWS, 8 * _SIZE), None, HeadNorms(noise(_SIZE), noise(_SIZE), 1e-6, values=True), slots)
    queries = noise(_ROWS, 4 * _SIZE)
    layer.rotate(queries, noise(_ROWS, _SIZE) / 2, HeadNorms(noise(_SIZE), None, 1e-6))
    return layer.attend(queries, views, scoring=Scoring(0.25, 3 + noise(4)), queries_only=True)


def _convolution(ops: Ops, noise: Noise) -> Tensor:
    rule = ops.short_convolution(ConvolutionWeights(noise(3, _SIZE), noise(_SIZE)))
    histories = noise(2, 2, _SIZE)
    plan = ops.plan_scan(_SCAN)
    return torch.cat([rule(noise(5, 3 * _SIZE), noise(2, 0), histories, plan) for _ in range(2)])


def _delta_rule(ops: Ops, noise: Noise) -> Tensor:
    shape = DeltaShape(key_heads=1, value_heads=2, key_size=_SIZE, value_size=_SIZE, kernel_size=4)
    vectors = {"convolution": noise(4, shape.channels), "decay_rates": noise(2).abs() / 8, "decay_bias": noise(2)}
    rule = ops.delta_rule(DeltaWeights(shape=shape, norm=Norm(noise(_SIZE), 1e-6), **vectors))
    states = noise(2, *shape.state)
    histories = noise(2, *shape.history)
    plan = ops.plan_scan(_SCAN)
    return torch.cat(
        [rule(noise(5, shape.channels + shape.output_size + 4), states, histories, plan) for _ in range(2)]
    )


def _race(ops: Ops, noise: Noise) -> Tensor:
    scores = noise(16, 3000)
    keys = np.arange(16, dtype=np.uint64) << np.uint64(60)
    if ops.device_race:
        return ops.device_race(scores, keys)
    return torch.tensor(ops.race(scores.numpy(), np.arange(3000)[None], keys))


def _graph(ops: Ops, noise: Noise) -> Tensor:
    replay = ops.replay()
    norm = Norm(noise(_SIZE), 1e-6)
    linear = ops.pack([_weight(Format.BF16, noise)], norm=norm)

    def run(inputs: Tensor) -> list[Tensor]:
        return [linear(inputs)]

    return torch.cat([replay(run, noise(rows, _SIZE))[0][:rows] for rows in (7, 8, 5)])


_TRIALS: dict[str, Callable[[Ops, Noise], Tensor]] = {
    "bf16 product": partial(_linear, Format.BF16, SILU),
    "int8 product": partial(_linear, Format.INT8, GELU),
    "Q4_K product": partial(_linear, Format.Q4_K, SILU),
    "Q6_K product": partial(_linear, Format.Q6_K, SILU),
    "FP8 product": partial(_linear, Format.FP8, SILU),
    "experts": partial(_experts, Format.BF16, SILU, biased=False),
    "MXFP4 experts": partial(_experts, Format.MXFP4, _CLAMPED, biased=True),
    "added norm": _added_norm,
    "attention": _attention,
    "attention with sinks over shared pages": _shared_attention,
    "short convolution": _convolution,
    "delta rule": _delta_rule,
    "sampling": _race,
    "graphs": _graph,
}
