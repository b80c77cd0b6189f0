"""What decides a token, besides the logits."""

import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from foredraft.request import SamplingParams
from foredraft.sampling.guide import Guide


class Rules:
    """A request's way of choosing tokens."""

    __slots__ = (
        "adjusts",
        "biased_tokens",
        "biases",
        "end_tokens",
        "guide",
        "num_prompt_tokens",
        "params",
        "seed",
        "shaping",
    )

    def __init__(
        self,
        params: SamplingParams,
        num_prompt_tokens: int,
        end_tokens: Collection[int] = (),
        guide: Guide | None = None,
    ) -> None:
        self.guide = guide  # for the target's draws only: it stands at the reply's newest token
        self.params = params
        self.num_prompt_tokens = num_prompt_tokens
        self.end_tokens = end_tokens
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.shaping = (params.temperature, params.top_k, params.top_p, params.min_p)
        biases = params.logit_bias or {}  # copied, as its owner may change it while the request runs
        self.biased_tokens = np.fromiter(biases, np.int64)
        self.biases = np.fromiter(biases.values(), np.float32)
        penalised = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        self.adjusts = bool(penalised or params.logit_bias or params.min_tokens)


class Draw(NamedTuple):
    """The choice of the token that follows `committed` and then `drafted`."""

    rules: Rules
    committed: Sequence[int]
    drafted: Sequence[int] = ()

    @property
    def token_index(self) -> int:
        return len(self.committed) + len(self.drafted)
