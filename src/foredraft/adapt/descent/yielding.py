"""Gives way to a request in the middle of a batch, which cannot be cut into pieces without wasting much of it."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from foredraft.adapt.descent.arithmetic import TrainingOps
from foredraft.adapt.pieces import Pieces

_Result = TypeVar("_Result")


class _WantedError(Exception):
    pass


class YieldingOps(TrainingOps):
    """Nearly all of a batch's time is in products, forward and backward, so it looks for a request before each."""

    _is_wanted: Callable[[], bool] | None = None

    def attempt(self, work: Callable[[], _Result], is_wanted: Callable[[], bool]) -> Pieces[_Result]:
        """Work that is broken off begins again in the next piece."""
        while True:
            yield
            self._is_wanted = is_wanted
            try:
                return work()
            except _WantedError:
                continue
            finally:
                self._is_wanted = None

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if self._is_wanted and self._is_wanted():
            raise _WantedError
        return super().matmul(left, right)
