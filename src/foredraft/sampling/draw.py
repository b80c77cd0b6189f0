"""What decides a token, besides the logits."""

import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from foredraft.core.request import SamplingParams
from foredraft.sampling.guide import Guide

_LEAST_TEMPERATURE = 1e-5  # a lower one comes from a client that cannot send 0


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
        "temperature",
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
        self.temperature = 0.0 if _keeps_only_the_best(params) else params.temperature
        self.shaping = (self.temperature, params.top_k, params.top_p, params.min_p)
        biases = params.logit_bias or {}  # copied, as its owner may change it while the request runs
        self.biased_tokens = np.fromiter(biases, np.int64)
        self.biases = np.fromiter(biases.values(), np.float32)
        penalised = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        self.adjusts = bool(penalised or params.logit_bias or params.min_tokens)

    @property
    def constrains(self) -> bool:
        return self.guide is not None and self.guide.constrains


def _keeps_only_the_best(params: SamplingParams) -> bool:
    """Such a request is greedy. Were it sampled, it would vary wherever logits tie, as those in bf16 often do."""
    return params.top_k == 1 or params.top_p == 0 or params.min_p == 1 or params.temperature < _LEAST_TEMPERATURE


class Draw(NamedTuple):
    """The choice of the token that follows `committed` and then `drafted`."""

    rules: Rules
    committed: Sequence[int]
    drafted: Sequence[int] = ()

    @property
    def token_index(self) -> int:
        return len(self.committed) + len(self.drafted)
