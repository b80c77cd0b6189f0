"""Speculative decoding for LLMs, with exactly the target's output."""

import os
import platform
from typing import TYPE_CHECKING

from foredraft.core.errors import ForedraftError
from foredraft.core.request import Completion, Delta, Failure, Query, SamplingParams

if TYPE_CHECKING:
    from foredraft.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "Completion", "Delta", "Failure", "ForedraftError", "Query", "SamplingParams"]

# On x86 a waiting OpenMP thread spins for 10 ms, on a core that the thread it waits for may need. This makes it 0.1 ms,
# if PyTorch has not been imported yet.
if platform.machine() == "x86_64" and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def __getattr__(name: str) -> object:
    # PyTorch and transformers take seconds to import, which `foredraft --help` should not pay.
    if name == "LLM":
        from foredraft.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
