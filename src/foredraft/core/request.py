"""What a user asks for, and what comes back."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from foredraft.core.config import check_count, flag
from foredraft.core.errors import ForedraftError, OptionError, ReplyError

DEFAULT_MAX_TOKENS = 512

MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
"""The fields for which a model may name its own default."""

_NO_SEED = -1  # as llama.cpp's clients send it

FinishReason = Literal["stop", "length"]


class _UnsetFloat(float):
    """A number that nobody asked for. It counts only if the model names no other."""


class _UnsetInt(int):
    """The same, for a whole number."""


_Unset = _UnsetFloat | _UnsetInt
_ONE = _UnsetFloat(1)
_ZERO = _UnsetFloat(0)
_ALL = _UnsetInt(0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt.

    Where `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is left out, the model's own default counts.

    Attributes:
        max_tokens: The most tokens to generate. `None` goes on until the context is full.
        min_tokens: The fewest; until then end tokens are masked and stop strings do not count.
        temperature: Divides the logits. 0 is greedy decoding.
        top_k: Keep this many tokens. 0 or -1 keeps all.
        top_p: Of those, keep the fewest whose probabilities sum to this. 0 keeps the best alone.
        min_p: Of those, keep the ones at least this likely beside the best.
        seed: Makes sampling repeatable. Without one, or with -1, each request gets a fresh seed.
        presence_penalty: Taken from the logit of each token that the reply has.
        frequency_penalty: The same, once for every time that it has it.
        repetition_penalty: Divides positive logits, and multiplies negative ones, of tokens in the prompt or reply.
        logit_bias: Added to logits, by token id.
        stop: A string, or several, that ends the reply and is left out of its text.
        stop_token_ids: Tokens that end the reply, besides the model's own end tokens.
        ignore_eos: Go on past the model's own end tokens.
        speculate: `False` turns drafting off for this request.
    """

    max_tokens: int | None = DEFAULT_MAX_TOKENS
    temperature: float = _ONE
    top_p: float = _ONE
    top_k: int = _ALL
    min_p: float = _ZERO
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = _ONE
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    speculate: bool = True

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens)
        self._check_numbers()
        if self.seed == _NO_SEED:
            object.__setattr__(self, "seed", None)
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

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """With these values in the fields that were left out, which then count as given."""
        unset = {name: value for name in MODEL_DEFAULTS if isinstance(value := getattr(self, name), _Unset)}
        settled: dict[str, Any] = {name: defaults.get(name, value.real) for name, value in unset.items()}
        return replace(self, **settled) if settled else self

    def _check_numbers(self) -> None:
        most_tokens = self.max_tokens or math.inf
        checks: list[tuple[str, bool, Callable[[float], bool], str]] = [
            ("temperature", False, lambda value: value >= 0, "a number of at least 0"),
            ("top_p", False, lambda value: 0 <= value <= 1, "a number from 0 to 1"),
            ("min_p", False, lambda value: 0 <= value <= 1, "a number from 0 to 1"),
            ("presence_penalty", False, lambda value: abs(value) <= 2, "a number from -2 to 2"),
            ("frequency_penalty", False, lambda value: abs(value) <= 2, "a number from -2 to 2"),
            ("repetition_penalty", False, lambda value: value > 0, "a number above 0"),
            ("top_k", True, lambda value: value >= -1, "a whole number of at least 1, or 0 for all"),
            ("min_tokens", True, lambda value: 0 <= value <= most_tokens, "a whole number from 0 to max_tokens"),
        ]
        if self.seed is not None:
            checks.append(("seed", True, lambda value: -(2**63) <= value < 2**64, "a whole number of 64 bits"))
        for option, whole, allowed, wanted in checks:
            value = getattr(self, option)
            if not (_is_number(value, whole=whole) and allowed(value)):
                raise OptionError(f"{option} ({flag(option)}) must be {wanted}, not {value!r}")
        if not isinstance(self.logit_bias, Mapping | None) or not all(
            _is_number(token, whole=True) and _is_number(bias) and abs(bias) <= 100
            for token, bias in (self.logit_bias or {}).items()
        ):
            raise OptionError("logit_bias (--logit-bias) must map token ids to numbers from -100 to 100")


def _is_number(value: object, *, whole: bool = False) -> bool:
    if isinstance(value, float):
        return not whole and math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**64


GREEDY_BY_DEFAULT = SamplingParams(temperature=_ZERO)
"""For the terminal and for calls with no params, unless the model asks for sampling."""


class Query:
    """A conversation or a raw prompt for `LLM.as_completed`, with its own id, params or options."""

    def __init__(
        self, prompt: Any, params: SamplingParams | None = None, *, id: str | int | None = None, **options: Any
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.id = id
        self.options = options


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished reply.

    Attributes:
        id: The prompt's id in its file, or else its index in the call.
        text: The reply as it was written, reasoning and calls too, without special tokens or the stop string.
        token_ids: Every generated token, the one that ended the reply included.
        finish_reason: "stop" for an end token or stop string, "length" for `max_tokens` or a full context.
        prompt_tokens: The prompt's length.
        steps: Target passes after the one that gave the first token.
        accept_length: Tokens after the first, per step; 1 with no steps.
        first_token_seconds: From the start of the prompt's first pass to the first token, plus the vision tower's time.
        decode_seconds: From the first token to the last.
        cached_tokens: Those of the prompt that came from the prefix cache.
        content: The answer alone.
        reasoning: What the model thought before it.
        tool_calls: In OpenAI's shape.
        logprobs: For each token, in OpenAI's shape, if they were asked for.
        schema_class: The pydantic class that `parsed` makes.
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
    cached_tokens: int = 0
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    logprobs: list[dict[str, Any]] | None = None
    schema_class: Any = field(default=None, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to go on with the conversation."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: part for key, part in parts.items() if part}

    @property
    def parsed(self) -> Any:
        """The content's JSON. It raises here, and not in the call, so that one reply costs a list none of the rest."""
        if self.finish_reason == "length":
            raise ReplyError("the reply was cut off at the length limit; raise max_tokens (--max-tokens)")
        try:
            return (self.schema_class.model_validate_json if self.schema_class else json.loads)(self.content)
        except ValueError as error:
            raise ReplyError(f"the reply is not the JSON that was asked for: {error}") from error

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "schema_class"}


@dataclass(frozen=True, kw_only=True)
class Failure:
    """In the place of a completion, for a caller who asked that a bad prompt fail alone."""

    id: str | int
    error: ForedraftError


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What a streamed reply gained. The last delta, and no other, carries the `completion`."""

    text: str
    token_ids: list[int]
    completion: Completion | None = None
    content: str = ""
    reasoning: str = ""
    logprobs: list[dict[str, Any]] | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None
