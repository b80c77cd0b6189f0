"""Speculative decoding for LLMs, with exactly the target's output."""

from typing import TYPE_CHECKING

from foredraft.core.errors import ForedraftError
from foredraft.core.request import Completion, Delta, Failure, Query, SamplingParams

if TYPE_CHECKING:
    from foredraft.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "Completion", "Delta", "Failure", "ForedraftError", "Query", "SamplingParams"]


def __getattr__(name: str) -> object:
    # PyTorch and transformers take seconds to import, which `foredraft --help` should not pay.
    if name == "LLM":
        from foredraft.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
