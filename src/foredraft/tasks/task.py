"""What can be asked of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foredraft.chat.options import ChatOptions
from foredraft.core.request import SamplingParams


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
    schema_class: Any = None  # a program's pydantic class, from which the schema was made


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
