"""Keeps a pass as native programs, with any calls that need Python between them.

A kernel that is being recorded does not run until its program ends. So the Python of even the first pass runs in one
go, and not from caches that each product has just emptied.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C import _DisableTorchDispatch as Unwatched
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft.core.recording import OVERHEAD, RECORDER
from foredraft.ops import _native
from foredraft.ops.arguments import tensors_in, with_tensors
from foredraft.ops.cpu.buffers import Lender, Pool
from foredraft.ops.device import from_array
from foredraft.ops.protocol import Pass

Plans = tuple[_native.Slots | _native.Views | _native.Scan, ...]


@dataclass(frozen=True, slots=True)
class _PythonCall:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Tensor | None]  # where later steps read each one; None for a view of an argument

    def __call__(self) -> None:
        results = tensors_in(self.function(*self.arguments, **self.keywords))
        for kept, result in zip(self.results, results, strict=True):
            if kept is not None:
                kept.copy_(result)


@dataclass(frozen=True, slots=True)
class Recording:
    inputs: list[NDArray[Any]]
    steps: list[_native.Program | _PythonCall]
    outputs: list[NDArray[Any]]
    num_calls: int

    def run(self, kernels: _native.Kernels, inputs: Sequence[NDArray[Any]], plans: Plans) -> list[Tensor]:
        for buffer, array in zip(self.inputs, inputs, strict=True):
            buffer[...] = array
        for step in self.steps:
            if isinstance(step, _PythonCall):
                step()
            else:
                kernels.run(step, plans)
        return [from_array(output.copy()) for output in self.outputs]


class Recorder(TorchDispatchMode):
    """The kernels record themselves. It watches PyTorch, as a CUDA graph does, so that no operator is left out."""

    def __init__(self, kernels: _native.Kernels, pool: Pool, plans: Plans) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kernels = kernels
        self._lender = Lender(pool)
        self._plans = plans
        self._steps: list[_native.Program | _PythonCall] = []
        self._is_repeatable = True
        self._running_seconds = 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operator would import PyTorch's compiler, which takes seconds."""
        return False

    def record(self, function: Pass, arguments: tuple[Any, ...]) -> tuple[list[Tensor], Recording | None]:
        """The pass's results. There is no recording if it read a number back, since it may have gone by that."""
        started = time.perf_counter()
        arguments = with_tensors(arguments, self._copy)
        inputs = [self.alias(tensor).numpy() for tensor in tensors_in(arguments)]
        try:
            _native.begin_recording(self._plans)
            outputs = copy_context().run(self._watch, function, arguments)
            last = _native.end_recording()
        except BaseException:  # Ctrl-C may come at any point, and a thread left recording would run no kernel again
            with suppress(ValueError):  # between two programs
                _native.end_recording()
            raise
        self._run(last)
        num_calls = sum(1 if isinstance(step, _PythonCall) else len(step) for step in self._steps)
        recording = Recording(inputs, self._steps, [self.alias(each).numpy() for each in outputs], num_calls)
        OVERHEAD.seconds += time.perf_counter() - started - self._running_seconds
        return [output.clone() for output in outputs], recording if self._is_repeatable else None

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with Unwatched():
            return self._lender.lend(shape, dtype)

    def alias(self, tensor: Tensor) -> Tensor:
        with Unwatched():
            return self._lender.alias(tensor)

    def add_call(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        program = _native.end_recording()
        token = RECORDER.set(None)
        try:
            self._run(program)
            with Unwatched():
                return self._keep(function, arguments, keywords, self._timed(function, *arguments, **keywords))
        finally:
            RECORDER.reset(token)
            _native.begin_recording(self._plans)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is torch.ops.aten.lift_fresh.default:  # a constant, which later steps may overwrite
            operator = torch.ops.aten.clone.default
        keywords = keywords or {}
        if operator.is_view:
            result = operator(*arguments, **keywords)
            if all(_memory(each) == _memory(arguments[0]) for each in tensors_in(result)):
                return result
        if torch.Tag.data_dependent_output in operator.tags or torch.Tag.inplace_view in operator.tags:
            self._is_repeatable = False
        return self.add_call(operator, arguments, keywords)

    def _watch(self, function: Pass, arguments: tuple[Any, ...]) -> list[Tensor]:
        """Runs in a context of its own, which ends with it."""
        RECORDER.set(self)
        with self:
            return function(*arguments)

    def _keep(self, function: Callable[..., Any], arguments: Any, keywords: dict[str, Any], result: Any) -> Any:
        """New tensors move to the pool, so that a recording holds no memory of its own."""
        given = {_memory(each) for each in tensors_in([arguments, *keywords.values()])}
        result = with_tensors(result, lambda each: each if _memory(each) in given else self._copy(each))
        results = [None if _memory(each) in given else self.alias(each) for each in tensors_in(result)]
        keywords = {name: with_tensors(value, self.alias) for name, value in keywords.items()}
        self._steps.append(_PythonCall(function, with_tensors(arguments, self.alias), keywords, results))
        return result

    def _copy(self, tensor: Tensor) -> Tensor:
        return self.new(tensor.shape, tensor.dtype).copy_(tensor)

    def _run(self, program: _native.Program) -> None:
        if len(program):
            self._timed(self._kernels.run, program, self._plans)
            self._steps.append(program)

    def _timed(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **keywords)
        self._running_seconds += time.perf_counter() - started
        return result


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
