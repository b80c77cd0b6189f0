"""One conversation to be answered, whatever file it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL.Image import Image

from foredraft.chat.conversation import Conversation, Dialogue, with_images
from foredraft.core.errors import PromptError, blaming


@dataclass(frozen=True)
class Prompt:
    id: str | int
    messages: Conversation
    origin: str = ""  # file and line
    tools: Sequence[Mapping[str, Any]] = ()  # OpenAI's tool objects, which the model is told of
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # the record's other fields of a chat request

    @classmethod
    def of_text(cls, id: str | int, text: str, origin: str = "") -> "Prompt":
        return cls(id, [{"role": "user", "content": text}], origin)

    def with_images(self, images: Sequence[Image]) -> "Prompt":
        """They go before the text of the last message."""
        return replace(self, messages=[*self.messages[:-1], with_images(self.messages[-1], images)])

    @property
    def raw_text(self) -> str:
        if len(self.messages) > 1:
            raise PromptError(f"--raw takes one message, and there are {len(self.messages)}; leave --raw out")
        if self.tools or self.template_variables:
            raise PromptError("tools and template variables need the chat template; leave --raw out")
        if (dialogue := Dialogue.of(self.messages)).images:
            raise PromptError("an image needs the chat template, which gives it its place; leave --raw out")
        return str(dialogue.as_strings()[0]["content"])

    def refuse_options(self, command: str) -> None:
        """For a command that decides by itself how replies are written."""
        if self.options:
            names = ", ".join(f'"{name}"' for name in self.options)
            with blaming(self.origin):
                raise PromptError(f"{command} cannot honour a record's {names}; remove that from the file")
