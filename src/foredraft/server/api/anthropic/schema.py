"""The body of a request for a message."""

# ruff: noqa: RUF012  # pydantic copies a default for each body

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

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


class OwnTool(Body):
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: Object
    input_examples: Items[Object] = []
    strict: bool = False
    defer_loading: bool = False
    # These ask for nothing that would change a reply.
    cache_control: Object = {}
    eager_input_streaming: bool = False
    allowed_callers: Items[str] = []


class BuiltInTool(Echoed):
    """One that Anthropic runs, or whose schema only its own models know."""

    type: str


def _tool_kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "own tool" if kind in (None, "custom") else "built-in tool"


Tool = Annotated[
    Annotated[OwnTool, Tag("own tool")] | Annotated[BuiltInTool, Tag("built-in tool")], Discriminator(_tool_kind)
]


class TextBlock(Echoed):
    type: Literal["text"]
    text: str


class Base64Source(Body):
    type: Literal["base64"]
    media_type: str = Field(pattern=r"^image/[\w.+-]+$")
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Echoed):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]


class TextSource(Echoed):
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: str | Items[Annotated[TextBlock | ImageBlock, BY_TYPE]]


class DocumentBlock(Echoed):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, BY_TYPE]
    title: str = ""
    context: str = ""


class SearchResultBlock(Echoed):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextBlock]


class ToolReferenceBlock(Echoed):
    type: Literal["tool_reference"]
    tool_name: str


Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Readable, BY_TYPE]] = ""
    is_error: bool = False


class ThinkingBlock(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolByName(Echoed):
    type: Literal["tool_reference"]
    name: str


class ToolInFull(Echoed):
    type: Literal["tool_definition"]
    definition: OwnTool


class ToolChangeBlock(Echoed):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName | ToolInFull, BY_TYPE]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class Effort(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class OutputConfig(Effort):
    format: SchemaFormat | None = None


class UserMessage(Echoed):
    role: Literal["user"]
    content: str | Items[Annotated[Readable | ToolResultBlock, BY_TYPE]]


class AssistantMessage(Echoed):
    role: Literal["assistant"]
    content: str | Items[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, BY_TYPE]]


class SystemMessage(Echoed):
    role: Literal["system"]
    content: str | Items[Annotated[TextBlock | ToolChangeBlock, BY_TYPE]] = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    block_binding: Object = {}  # about signatures, which are not checked


class KeptThinking(Body):
    """The one edit that changes nothing. Claude Code sends it."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Body):
    edits: Items[KeptThinking] = []


class CountRequest(Addressed):
    messages: Items[Message] = Field(min_length=1)
    system: str | Items[TextBlock] = ""
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Object = {}
    # These ask for nothing that would change a reply.
    context_management: ContextManagement = ContextManagement()
    cache_control: Object = {}
    metadata: Object = {}
    diagnostics: Object = {}
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None


class MessageRequest(CountRequest):
    max_tokens: Positive | None = None
    stop_sequences: Items[str] = []
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    seed: Seed | None = None
    stream: bool = False
    thread: Object | None = None
    cache_salt: str | None = Field(default=None, min_length=1)
