"""How Python that belongs to a pass, such as a sum among ranks, gets into a CPU's recording of it."""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class CallRecorder(Protocol):
    def add_call(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call it now, and again at this point of every replay."""


RECORDER: ContextVar[CallRecorder | None] = ContextVar("recorder", default=None)
"""Set only while this thread records a pass."""


class _Overhead(threading.local):
    seconds = 0.0


OVERHEAD = _Overhead()
"""The time that this thread's recordings have taken so far, beyond what replaying them would have."""


def at_every_replay(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function from tensors to tensors that does more than call kernels and PyTorch's operators."""

    @functools.wraps(function)
    def recorded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        recorder = RECORDER.get()
        if recorder is None:
            return function(*arguments, **keywords)
        result: _Result = recorder.add_call(function, arguments, keywords)
        return result

    return recorded
