"""What a conversation asks of the chat template, beside its messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.chat.tools import Toolbox
from foredraft.core.config import check_templating

SWITCHES = ("enable_thinking", "thinking")  # Qwen's name for it, and DeepSeek's


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    toolbox: Toolbox | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning: str = "auto"
    reasoning_effort: str | None = None
    thinks_only_if_able: bool = False  # otherwise a model that cannot think refuses to be asked
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @staticmethod
    def of(reasoning: str, variables: Mapping[str, Any] | None) -> "ChatOptions":
        """From the values of `--reasoning` and `--chat-template-kwargs`."""
        check_templating(reasoning, variables)
        return ChatOptions(reasoning=reasoning, variables=variables or {})

    @property
    def insists_on_thinking(self) -> bool:
        """A variable insists on nothing: clients send theirs to every model."""
        is_asked = self.reasoning == "on" or self.reasoning_effort is not None
        return self.thinks is True and is_asked and not self.thinks_only_if_able

    @property
    def thinks(self) -> bool | None:
        """Off wins, since clients send an effort by default. `None` leaves it to the model."""
        wishes = [value for name in SWITCHES if isinstance(value := self.variables.get(name), bool)]
        if self.reasoning != "auto":
            wishes.append(self.reasoning == "on")
        if self.reasoning_effort is not None:
            wishes.append(self.reasoning_effort != "none")
        return all(wishes) if wishes else None


NO_OPTIONS = ChatOptions()
