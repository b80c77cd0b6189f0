"""Request bodies: OpenAI's, with the fields that vLLM, llama.cpp and OpenRouter add."""

# ruff: noqa: RUF012  # pydantic copies a default for each body

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from foredraft.server.api.fields import (
    Addressed,
    Body,
    Count,
    Echoed,
    FunctionName,
    Items,
    Object,
    Penalty,
    Positive,
    Probability,
    Seed,
    Temperature,
    TokenIds,
    TopK,
)

Unlimited = Literal[-1]  # llama.cpp's way to name no limit
Schema = Annotated[
    Object, BeforeValidator(lambda value: from_json(value, allow_inf_nan=False) if isinstance(value, str) else value)
]


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Object = {}  # a hint that some clients add, and every prefix is cached anyway


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str
    cache_control: Object = {}


class CalledFunction(Echoed):
    name: str
    arguments: str


class ToolCall(Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ReasoningDetail(Echoed):
    """One that is encrypted has neither field, and means nothing to another model."""

    text: str | None = None
    summary: str | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Items[ReasoningDetail] = []
    refusal: str | None = None
    annotations: list[Any] = []
    # Clients' own notes on a message.
    parsed: Any = None
    type: Literal["text"] = "text"
    provider_specific_fields: Object = {}
    cache_control: Object = {}


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function
    cache_control: Object = {}


class NamedFunction(Echoed):
    """Some clients give the whole function."""

    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: NamedFunction


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class ToolSubset(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Reasoning(Body):
    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: Count | None = None


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: Object = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None


class Prediction(Body):
    type: Literal["content"]
    content: str | Items[TextPart]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # pads OpenAI's chunks, and changes no text
    include_drafts: bool = False


class Sampling(Addressed):
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    seed: Seed | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(default=None, gt=0)
    repeat_penalty: float | None = Field(default=None, gt=0)
    n_predict: Positive | Unlimited | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    min_tokens: Count = 0
    stop: str | Items[str] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    speculate: bool = True
    n: Positive = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    skip_special_tokens: Literal[True] = True
    prediction: Prediction | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None
    grammar: str | None = None
    json_schema: Object | None = None
    cache_prompt: bool = True
    cache_salt: str | None = Field(default=None, min_length=1)
    user: str | None = None


class Templating(Body):
    tools: Items[Tool] = []
    chat_template_kwargs: Object = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatRequest(Sampling, Templating):
    messages: Items[Message] = Field(min_length=1)
    max_tokens: Positive | Unlimited | None = None
    max_completion_tokens: Positive | Unlimited | None = None
    logprobs: bool = False
    top_logprobs: Count | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = True
    thinking_token_budget: Count | None = None
    # These ask for nothing that would change a reply.
    metadata: Object = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Object = {}
    store: bool = False
    service_tier: str | None = None
    modalities: Items[Literal["text"]] = []

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude


class CompletionRequest(Sampling):
    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    max_tokens: Count | Unlimited | None = None
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True
    best_of: Positive | None = None


class TokenizeRequest(Addressed, Templating):
    prompt: str | None = None
    messages: Items[Message] | None = Field(default=None, min_length=1)
    add_special_tokens: bool | None = None


class DetokenizeRequest(Addressed):
    tokens: TokenIds
