"""The CUDA backend on a GPU, or else under Triton's interpreter."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from triton.runtime import interpreter

from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.cuda.backend import CudaOps
from foredraft.ops.device import HOST

HAS_GPU = torch.cuda.is_available()
KERNELS = [*supported_instruction_sets(), "cuda"]


def _hasten_the_interpreter():
    """It works out overflow checks that it never applies, and patches its language anew for every helper call."""
    builder, launch, call = (
        interpreter.interpreter_builder,
        interpreter.GridExecutor.__call__,
        interpreter.InterpretedFunction.__call__,
    )
    builder.options, patched = replace(builder.options, sanitize_overflow=False), set()

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    def call_patching_once(helper, *arguments, **constants):
        if helper.fn.__module__ in patched:
            return helper.rewrite()(*arguments, **constants)
        patched.add(helper.fn.__module__)
        return call(helper, *arguments, **constants)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call_patching_once


def _multiply_as_a_card_does():
    """There a sum depends only on its own row and column. NumPy's float32 sums vary with the shapes too."""

    def dot(_, left, right, sums, *options):
        exact = left.data.astype("float64") @ right.data.astype("float64") + sums.data
        return interpreter.TensorHandle(exact.astype(sums.data.dtype), sums.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


_hasten_the_interpreter()
_multiply_as_a_card_does()


def with_their_tiers(names):
    """Parameters for a test. The quick tier takes only the kernels that this machine would choose, and their twins."""
    quick = ("cpu", "torch", CpuOps(1).description.removeprefix("cpu (").removesuffix(")"))
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def kernels(name, threads=2):
    return CudaOps(torch.device("cuda", 0) if HAS_GPU else HOST) if name == "cuda" else CpuOps(threads, name)


def on(ops, value):
    """A tensor, or a dataclass with its tensors, on the backend's device."""
    if is_dataclass(value):
        return replace(value, **{field.name: on(ops, getattr(value, field.name)) for field in fields(value)})
    return value.to(ops.device, copy=True) if isinstance(value, torch.Tensor) else value
