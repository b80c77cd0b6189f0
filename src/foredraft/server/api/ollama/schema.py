"""Ollama's request bodies. It passes over fields that it does not know, and its clients count on that."""

# ruff: noqa: RUF012  # pydantic copies a default for each body

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from foredraft.server.api.fields import (
    Count,
    Echoed,
    FunctionName,
    Items,
    Object,
    Penalty,
    Probability,
    Seed,
    Temperature,
    TokenIds,
    TopK,
)


def _only(neutral: object) -> AfterValidator:
    def check(value: Any) -> Any:
        if value != neutral:
            raise ValueError("it is not supported; leave it out")
        return value

    return AfterValidator(check)


class Options(Echoed):
    """Those that say how to load a model, such as `num_ctx`, are settled when the server starts."""

    num_predict: int = Field(default=-1, lt=2**31)
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: float | None = Field(default=None, gt=0)
    repeat_last_n: int | None = None
    stop: str | Items[str] = []
    typical_p: Annotated[float, _only(1)] = 1


class CalledFunction(Echoed):
    name: str
    arguments: Object | str = {}


class ToolCall(Echoed):
    id: str | None = None
    function: CalledFunction


class Message(Echoed):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    images: Items[str] = []
    tool_calls: Items[ToolCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None


class Function(Echoed):
    name: FunctionName
    description: str | None = None
    parameters: Object | None = None


class Tool(Echoed):
    function: Function


class ShowRequest(Echoed):
    model: str | None = None
    name: str | None = None  # its older name


class Sampling(Echoed):
    model: str | None = None
    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | Object = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    chat_template_kwargs: Object = {}
    cache_salt: str | None = Field(default=None, min_length=1)


class ChatRequest(Sampling):
    messages: Items[Message] = []
    tools: Items[Tool] = []


class GenerateRequest(Sampling):
    prompt: str = ""
    system: str = ""
    images: Items[str] = []
    context: TokenIds = []
    raw: bool = False
    suffix: Annotated[str, _only("")] = ""
    template: Annotated[str, _only("")] = ""
