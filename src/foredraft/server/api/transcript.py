"""A conversation as chat templates take it, built from any API's messages."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from foredraft.chat.tools import Message

Part = dict[str, Any]

_SEAL = "foredraft:"


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str = "auto") -> Part:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def call(id: str, name: str, arguments: str | dict[str, Any]) -> Message:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def sealed(reasoning: str) -> str:
    """For a field that clients send back unread. It keeps nothing secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(token: str) -> str:
    """Another server's token means nothing to this model."""
    if token.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(token.removeprefix(_SEAL)).decode()
    return ""


class Transcript:
    def __init__(self, turns: Sequence[Message] = ()) -> None:
        self.turns = list(turns)
        self._gallery: Message | None = None  # the images of the latest results

    def say(self, role: str, parts: Sequence[Part]) -> None:
        self.turns.append({"role": role, "content": _content(parts)})

    def reply(self, reasoning: str, parts: Sequence[Part], calls: Sequence[Message]) -> None:
        fields = {"reasoning_content": reasoning, "tool_calls": list(calls)}
        self.say("assistant", parts)
        self.turns[-1] |= {key: value for key, value in fields.items() if value}

    def result(self, call_id: str | None, parts: Sequence[Part]) -> None:
        """Templates show images only in a user's turn, so one with them follows all the results."""
        follows_gallery = bool(self.turns) and self.turns[-1] is self._gallery
        images: list[Part] = self.turns.pop()["content"] if follows_gallery else []
        images += [part for part in parts if part["type"] != "text"]
        self.say("tool", [part for part in parts if part["type"] == "text"])
        if call_id is not None:
            self.turns[-1]["tool_call_id"] = call_id
        if images:
            self._gallery = {"role": "user", "content": images}
            self.turns.append(self._gallery)

    @property
    def ends_in_begun_reply(self) -> bool:
        last = self.turns[-1]
        return last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last


def _content(parts: Sequence[Part]) -> str | list[Part]:
    match [part for part in parts if part.get("text") != ""]:
        case []:
            return ""
        case [{"text": str(text)}]:
            return text
        case several:
            return several
