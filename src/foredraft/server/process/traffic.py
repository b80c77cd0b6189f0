"""What the front and the engine's process say to each other, as pickles over a socket pair that only they hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from foredraft.chat.formats.base import ChatFormat
from foredraft.chat.options import ChatOptions
from foredraft.chat.thinking import Thinking
from foredraft.core.request import FinishReason, SamplingParams
from foredraft.server.errors import ApiError


@dataclass(frozen=True, kw_only=True)
class Chat(ChatOptions):
    messages: list[dict[str, Any]]

    @property
    def image_parts(self) -> list[dict[str, Any]]:
        lists = (message["content"] for message in self.messages if isinstance(message["content"], list))
        return [part for parts in lists for part in parts if part["type"] == "image_url"]


@dataclass(frozen=True)
class OutputFormat:
    param: str  # the field that asked for it
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    lenient: bool = False  # whether schema keywords that cannot be enforced are skipped


@dataclass(frozen=True, kw_only=True)
class Generate:
    """Its choices are numbered prompt by prompt."""

    prompts: Chat | Sequence[str | Sequence[int]]
    params: SamplingParams
    n: int = 1
    num_logprobs: int | None = None
    echo: bool = False
    only_scores: bool = False  # its one token is no part of the reply
    add_special_tokens: bool = True
    output_format: OutputFormat | None = None
    thinking_budget: int | None = None
    prediction: str | None = None
    context: Sequence[int] = ()  # tokens that go before a conversation's
    cache_salt: bytes = b""  # nothing that is cached is shared between two salts
    client: str = ""  # whose share of the seats it takes

    @property
    def num_choices(self) -> int:
        return self.n * (1 if isinstance(self.prompts, Chat) else len(self.prompts))


@dataclass(frozen=True)
class Tokenize:
    prompt: Chat | str
    add_special_tokens: bool


@dataclass(frozen=True)
class Detokenize:
    tokens: Sequence[int]


Task = Generate | Tokenize | Detokenize
"""The front sends `(job id, task)`, and `(job id, None)` to cancel."""


@dataclass(frozen=True, kw_only=True)
class Ready:
    max_model_len: int
    max_num_seqs: int
    drafter: str | None
    draft_tokens: int | str
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    family: str = ""
    weight_bytes: int = 0
    sees: bool = False
    thinks: bool = False


@dataclass(frozen=True, kw_only=True)
class Load:
    running: int
    waiting: int
    used_pages: int
    idle_pages: int
    num_pages: int
    preemptions: int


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


Event = Accepted | Output | ApiError | list[int] | str
"""The engine sends `Ready`, or why it could not load. Then, again and again, `([(job id, event), ...], Load)`.

If a rank ends, it sends that error last.
"""
