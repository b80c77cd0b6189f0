"""What the engine says of a task, in plain values that another process can take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foredraft.chat.formats.base import ChatFormat
from foredraft.chat.thinking import Thinking
from foredraft.core.request import FinishReason


@dataclass(frozen=True, kw_only=True)
class Accepted:
    prompt_tokens: list[list[int]]
    echoed: list[str]  # each prompt's text, if it was asked for
    thinking: Thinking
    format: ChatFormat


class Scored(NamedTuple):
    token: bytes
    logprob: float | None  # a prompt's first token has none
    best: Sequence["Scored"] = ()
    shown: bool = True  # whether it is part of the text


class Step(NamedTuple):
    num_drafted: int
    num_accepted: int
    predicted: bool
    accepted_text: str
    own_text: str
    rejected_text: str  # of a tree, its likeliest branch after the accepted tokens
    depth: int
    num_predicted: int
    num_predicted_accepted: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """What one step added to one choice."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Scored]
    prompt_logprobs: list[Scored]  # with its first token
    step: Step
    cached_tokens: int
    reasoning_tokens: int
    finish_reason: FinishReason | None
    stop: str | None = None  # the stop string that ended it
