"""What a user asks for, what comes back, and a request's state in between."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from foredraft.config import check_count, not_supported_yet
from foredraft.errors import OptionError, PromptError

DEFAULT_MAX_TOKENS = 512

FinishReason = Literal["stop", "length"]
Conversation = Sequence[Mapping[str, object]]


def check_conversation(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise PromptError('messages must be a list of one or more {"role": ..., "content": ...}')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f'message {number} needs a "role" and a "content"')
        if not isinstance(message.get("content"), str):
            raise PromptError(f'the "content" of message {number} must be a string; parts and images are not supported')


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt.

    Attributes:
        max_tokens: The most tokens to generate. `None` goes on until the context is full.
        temperature: Only 0, greedy decoding, is supported so far.
        top_p, top_k, seed: Belong to sampling; any value but the default is refused so far.
        stop: A string, or several, that ends the reply and is left out of its text.
        stop_token_ids: Tokens that end the reply, besides the model's own end tokens.
        ignore_eos: Go on past the model's own end tokens.
        speculate: `False` turns drafting off for this request.
    """

    max_tokens: int | None = DEFAULT_MAX_TOKENS
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    speculate: bool = True

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens)
        if not isinstance(self.temperature, int | float) or not self.temperature >= 0:
            raise OptionError(f"temperature (--temperature) must be a number of at least 0, not {self.temperature!r}")
        if not isinstance(self.stop, Sequence | None) or not all(isinstance(s, str) and s for s in self.stop_strings):
            raise OptionError(f"stop (--stop) must be one or more strings, none of them empty, not {self.stop!r}")
        if not isinstance(self.stop_token_ids, Sequence) or any(type(id) is not int for id in self.stop_token_ids):
            raise OptionError(f"stop_token_ids must be a list of token ids, not {self.stop_token_ids!r}")
        for option in ("ignore_eos", "speculate"):
            if not isinstance(getattr(self, option), bool):
                raise OptionError(f"{option} must be True or False, not {getattr(self, option)!r}")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def require_greedy(params: SamplingParams) -> None:
    if params.temperature != 0:
        raise not_supported_yet(f"temperature {params.temperature:g} (--temperature)", "set temperature=0")
    if params.top_p != 1:
        raise not_supported_yet("top_p (--top-p)", "leave it out")
    if params.top_k != 0:
        raise not_supported_yet("top_k (--top-k)", "leave it out")
    if params.seed is not None:
        raise not_supported_yet("seed (--seed)", "leave it out: greedy decoding repeats without one")


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished reply.

    Attributes:
        id: The prompt's id in its file, or else its index in the call.
        text: The reply, without special tokens or the stop string.
        token_ids: Every generated token, the one that ended the reply included.
        finish_reason: "stop" for an end token or stop string, "length" for `max_tokens` or a full context.
        prompt_tokens: The prompt's length.
        steps: Target passes after the one that gave the first token.
        accept_length: Tokens after the first, per step; 1 with no steps.
        first_token_seconds: From the start of the prompt's first pass to the first token.
        decode_seconds: From the first token to the last.
    """

    id: str | int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    steps: int
    accept_length: float
    first_token_seconds: float
    decode_seconds: float


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What a streamed reply gained. The last delta, and no other, carries the `completion`."""

    text: str
    token_ids: list[int]
    completion: Completion | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None


@dataclass(eq=False)
class Request:
    """The scheduler's view of a sequence. Tokens from `num_cached` on have not been read by the target."""

    id: int
    tokens: list[int]  # the prompt, then the reply
    num_prompt_tokens: int
    max_length: int  # of `tokens`
    speculate: bool
    num_cached: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > self.num_prompt_tokens
