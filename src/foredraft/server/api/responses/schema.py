"""The body of a request for a response."""

# ruff: noqa: RUF012  # pydantic copies a default for each body

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from foredraft.server.api.fields import (
    BY_TYPE,
    Addressed,
    Body,
    Count,
    Echoed,
    FunctionName,
    Items,
    Object,
    Positive,
    Probability,
    Seed,
    Temperature,
    TopK,
)


class TextPart(Echoed):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class RefusalPart(Echoed):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Echoed):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


Content = str | Items[Annotated[TextPart | ImagePart | RefusalPart, BY_TYPE]]


class TextInput(Body):
    type: Literal["text"]


class GrammarInput(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class _OwnTool(Body):
    name: FunctionName
    description: str | None = None
    # Every tool is listed at once, and the model calls it directly and waits for it.
    defer_loading: bool | None = None
    allowed_callers: Items[str] | None = None
    async_: bool | None = Field(default=None, alias="async")


class FunctionTool(_OwnTool):
    type: Literal["function"]
    parameters: Object | None = None
    strict: bool = False
    output_schema: Object | None = None  # for programs that call it, and the model writes none


class CustomTool(_OwnTool):
    type: Literal["custom"]
    format: Annotated[TextInput | GrammarInput, BY_TYPE] | None = None


class Namespace(Body):
    type: Literal["namespace"]
    name: FunctionName
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, BY_TYPE]]


class HostedTool(Echoed):
    """Codex offers these without being asked, so they are left out. Any other is refused by its type."""

    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "image_generation",
        "tool_search",
    ]


Tool = Annotated[FunctionTool | CustomTool | Namespace | HostedTool, BY_TYPE]


class Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Echoed):
    type: Literal["reasoning"]
    summary: Items[TextPart] = []
    content: Items[TextPart] = []
    encrypted_content: str = ""


class _Call(Echoed):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str


class CallOutput(Echoed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content


class Reference(Echoed):
    type: Literal["item_reference"]
    id: str


class AdditionalTools(Echoed):
    type: Literal["additional_tools"]
    tools: Items[Tool]


class Search(Echoed):
    """Of a conversation that began elsewhere. What was found is not in it."""

    type: Literal["web_search_call"]


def _typed(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message" if "role" in item or "id" not in item else "item_reference"}
    return item


Item = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | CallOutput | Reference | AdditionalTools | Search,
    BY_TYPE,
    BeforeValidator(_typed),
]


class NamedTool(Echoed):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolSubset(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[NamedTool | HostedTool, BY_TYPE]]


class ReasoningOptions(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    schema_: Object = Field(alias="schema")
    strict: bool = False


class TextOptions(Body):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] = PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class CountRequest(Addressed):
    input: str | Items[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Annotated[NamedTool | ToolSubset, BY_TYPE] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    chat_template_kwargs: Object = {}
    truncation: Literal["auto", "disabled"] = "disabled"  # with either, a prompt that is too long is refused


class ResponseRequest(CountRequest):
    max_output_tokens: Positive | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    seed: Seed | None = None
    top_logprobs: Count | None = None
    include: Items[str] = []
    stream: bool = False
    store: bool = True
    background: Literal[False] = False
    cache_salt: str | None = Field(default=None, min_length=1)
    # These ask for nothing that would change a reply.
    metadata: dict[str, str] = {}
    client_metadata: Object = {}
    stream_options: Object = {}
    max_tool_calls: Count | None = None  # of hosted tools
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Object = {}
