"""`chat` at work: the conversation so far, and what each typed line does to it."""

import difflib
import os
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foredraft.chat.conversation import with_images
from foredraft.chat.options import ChatOptions
from foredraft.cli import terminal
from foredraft.core.errors import OptionError, PromptError, ReplyError
from foredraft.core.request import SamplingParams

if TYPE_CHECKING:
    from PIL.Image import Image

    from foredraft.chat.template import ChatTemplate
    from foredraft.llm import LLM

# A first word with a slash inside it is a path, and so begins a message.
_COMMAND = re.compile(r"\s*(?P<escape>/+(?=/[\w?]))?(?P<name>/(?:[\w?][^\s/]*)?)(?:\s+(?P<argument>.*))?", re.DOTALL)
_ALIASES = {"/?": "/help", "/reset": "/clear", "/exit": "/bye", "/quit": "/bye"}
_OLLAMAS = {"/set": ["/system", "/think"]}  # by its spelling it is nearest to /reset, which loses the conversation
_HELP = {
    "/system TEXT": "Set the system message. Alone it shows it, and /system off removes it",
    "/think on|off|auto": "Whether the model reasons first. Alone it means on",
    "/image FILE": "Add a picture to the next message",
    "/clear": "Forget the conversation, but not the system message",
    "/bye": "End, as Ctrl-D does. Ctrl-C drops only the current turn",
    "/help": "Show this list",
    "//word": "Send a message that begins with /word",
}


class Talk:
    def __init__(
        self,
        llm: "LLM",
        template: "ChatTemplate",
        params: SamplingParams,
        keywords: Mapping[str, Any],
        read_image: Callable[[Path], "Image"],
    ) -> None:
        self.system: str | None = None
        self.images: list[Image] = []  # for the next message
        self.is_over = False
        self.has_refused = False
        self._llm = llm
        self._template = template
        self._params = params
        self._keywords = keywords
        self._read_image = read_image
        self._history: list[Mapping[str, object]] = []
        self._reasoning = "auto"

    def take(self, line: str) -> None:
        command = _COMMAND.fullmatch(line)
        try:
            if command and not command["escape"]:
                self._obey(command["name"].lower(), (command["argument"] or "").strip())
            else:
                self._say(line.replace("/", "", 1) if command else line)
        except (PromptError, OptionError, ReplyError) as error:
            terminal.report_error(str(error))
            self.has_refused = True

    def _obey(self, name: str, argument: str) -> None:
        bare = {"/help": _show_help, "/clear": self._clear, "/bye": self._end}
        taking = {"/system": self._set_system, "/think": self._set_reasoning, "/image": self._add_image}
        known = _ALIASES.get(name, name)
        if known in taking:
            taking[known](argument)
        elif known not in bare:
            near = _OLLAMAS.get(name) or difflib.get_close_matches(name, [*bare, *taking, *_ALIASES], n=1)
            advice = f"did you mean {' or '.join(near)}?" if near else "see /help."
            raise OptionError(f"{name} is no command; {advice} To send it as a message, begin with /{name}")
        elif argument:
            raise OptionError(f"{name} takes nothing after it. To send the line as a message, begin with /{name}")
        else:
            bare[known]()

    def _say(self, text: str) -> None:
        turns = [*self._history, with_images({"role": "user", "content": text}, self.images)]
        messages = turns if self.system is None else [{"role": "system", "content": self.system}, *turns]
        try:
            deltas = self._llm.stream(messages, self._params, reasoning=self._reasoning, **self._keywords)
            with closing(deltas):
                for delta in deltas:
                    terminal.write(delta.text)
                    if delta.completion:
                        terminal.write("\n")
                        terminal.note_speed(delta.completion)
                        self._history = [*turns, {"role": "assistant", "content": delta.completion.text}]
                        self.images = []
        except PromptError as error:
            advice = ", or /clear the conversation" if self._history or self.images else ""
            raise PromptError(f"{error}{advice}") from None
        except KeyboardInterrupt:
            terminal.write("\n")
            terminal.note("[turn dropped]")

    def _clear(self) -> None:
        self._history = []
        self.images = []
        terminal.note("[new conversation]")

    def _end(self) -> None:
        self.is_over = True

    def _set_system(self, text: str) -> None:
        if text:
            self.system = None if text == "off" else text
        terminal.note("[no system message]" if self.system is None else f"[system: {self.system}]")

    def _set_reasoning(self, word: str) -> None:
        reasoning = word.lower() or "on"
        if reasoning not in ("on", "off", "auto"):
            raise OptionError("/think takes on, off or auto. To send the line as a message, begin with //think")
        self._template.check_reasoning(ChatOptions(reasoning=reasoning))
        self._reasoning = reasoning
        terminal.note(f"[thinking: {reasoning}]")

    def _add_image(self, text: str) -> None:
        self.images.append(self._read_image(_typed_path(text)))
        terminal.note("[the image goes with your next message]")


def _show_help() -> None:
    width = max(map(len, _HELP))
    for usage, meaning in _HELP.items():
        terminal.note(f"{usage:{width}}  {meaning}")


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    if not text:
        raise PromptError("/image needs the name of a file")
    with suppress(ValueError):
        if not os.path.exists(text) and len(words := shlex.split(text)) == 1:
            text = words[0]
    return Path(os.path.expanduser(text))
