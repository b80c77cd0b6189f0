"""What a program or a command asks of a reply, beside its sampling: checked once, and then put into each task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict, cast

from foredraft.chat.conversation import Conversation
from foredraft.chat.tools import Toolbox
from foredraft.core.config import check_count, check_templating
from foredraft.core.errors import OptionError
from foredraft.core.request import SamplingParams
from foredraft.tasks.errors import in_one_line
from foredraft.tasks.output_formats import FORMAT_KEYWORDS, output_format
from foredraft.tasks.task import Chat, Generate, OutputFormat
from foredraft.tasks.toolboxes import TOOL_MODES, chosen_toolbox

ToolChoice = str | Mapping[str, Any]


class ReplyKeywords(TypedDict, total=False):
    """They are described in docs/reference/python.md."""

    schema: Mapping[str, Any] | str | type | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool | None
    logprobs: int | bool | None
    prediction: str | None
    thinking_token_budget: int | None


_KEYWORDS = (*ReplyKeywords.__annotations__, "reasoning", "chat_template_kwargs")


def overridden(keywords: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A format of any kind takes the place of any other."""
    dropped = FORMAT_KEYWORDS if own.keys() & FORMAT_KEYWORDS else ()
    return {name: value for name, value in keywords.items() if name not in dropped} | dict(own)


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    output_format: OutputFormat | None = None
    toolbox: Toolbox | None = None
    tool_choice: ToolChoice = "auto"
    num_logprobs: int | None = None
    prediction: str | None = None
    thinking_budget: int | None = None
    reasoning: str = "auto"
    variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        if unknown := [name for name in keywords if name not in _KEYWORDS]:
            is_sampling = unknown[0] in SamplingParams.__dataclass_fields__
            advice = "it goes in SamplingParams" if is_sampling else f"there are {', '.join(_KEYWORDS)}"
            raise OptionError(f"{unknown[0]} is no option of this call; {advice}")
        given = {name: value for name, value in keywords.items() if value is not None}
        reasoning, variables = given.get("reasoning", "auto"), given.get("chat_template_kwargs", {})
        check_templating(reasoning, variables)
        if (budget := given.get("thinking_token_budget")) is not None:
            check_count("thinking_token_budget", budget, least=0)
        if not isinstance(prediction := given.get("prediction"), str | None):
            raise OptionError(f"prediction must be a string, not {type(prediction).__name__}")
        choice = given.get("tool_choice", "auto")
        with in_one_line():
            toolbox = chosen_toolbox(given.get("tools", ()), choice, given.get("parallel_tool_calls", True))
        return cls(
            output_format=output_format(given),
            toolbox=toolbox,
            tool_choice=_in_full(choice),
            num_logprobs=_num_logprobs(given.get("logprobs", False)),
            prediction=prediction,
            thinking_budget=budget,
            reasoning=reasoning,
            variables=variables,
        )

    def chat_task(self, messages: Conversation, params: SamplingParams) -> Generate:
        unchecked = cast(list[dict[str, Any]], messages)  # until the task is prepared
        chat = Chat(messages=unchecked, toolbox=self.toolbox, variables=self.variables, reasoning=self.reasoning)
        return self._task(chat, params)

    def raw_task(self, prompt: str | Sequence[int], params: SamplingParams) -> Generate:
        if self.reasoning != "auto" or self.variables:
            raise OptionError("reasoning and chat_template_kwargs apply to messages, not to a raw prompt")
        if self.toolbox or self.thinking_budget is not None:
            raise OptionError("tools and thinking_token_budget apply to messages, not to a raw prompt")
        return self._task([prompt], params)

    def _task(self, prompts: Chat | list[str | Sequence[int]], params: SamplingParams) -> Generate:
        if self.prediction and not params.speculate:
            raise OptionError("a prediction is a draft, and speculate is False; leave one out")
        return Generate(
            prompts=prompts,
            params=params,
            num_logprobs=self.num_logprobs,
            output_format=self.output_format,
            thinking_budget=self.thinking_budget,
            prediction=self.prediction,
        )


PLAIN_REPLY = ReplyOptions()


def _in_full(choice: ToolChoice) -> ToolChoice:
    """As a request's body has it."""
    is_name = isinstance(choice, str) and choice not in TOOL_MODES
    return {"type": "function", "function": {"name": choice}} if is_name else choice


def _num_logprobs(wanted: Any) -> int | None:
    if isinstance(wanted, bool):
        return 0 if wanted else None
    check_count("logprobs", wanted, least=0)
    return int(wanted)
