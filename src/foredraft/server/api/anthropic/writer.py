"""A message, whole or as events."""

import uuid
from typing import NamedTuple

from pydantic_core import from_json

from foredraft.server.api.answers import Json
from foredraft.server.api.anthropic import schema
from foredraft.server.api.anthropic.errors import error_body
from foredraft.server.api.delivery import Writer
from foredraft.server.api.transcript import sealed
from foredraft.server.errors import ApiError
from foredraft.tasks.events import Arguments, CallBegun, CallEnded, Ended, Event, Progress, Text, Usage

_STOP_REASONS = {
    "end": "end_turn",
    "calls": "tool_use",
    "stop": "stop_sequence",
    "limit": "max_tokens",
    "context": "model_context_window_exceeded",
}
_EMPTY_BLOCKS = {
    "content": {"type": "text", "text": ""},
    "reasoning": {"type": "thinking", "thinking": "", "signature": ""},
}


class _Block(NamedTuple):
    empty: Json
    pieces: list[str]


class MessageWriter(Writer):
    def __init__(self, body: schema.MessageRequest, usage: Usage, model: str) -> None:
        self._shows_thinking = not body.thinking or body.thinking.display != "omitted"
        self._usage = usage
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[_Block] = []
        self._is_open = False  # the last block
        self._has_started = False

    def add(self, progress: Progress) -> list[Json]:
        return [*self._start(), *(message for event in progress.events for message in self._messages(event))]

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def keep_alive(self) -> str:
        return self.framed([*self._start(), {"type": "ping"}])

    def whole(self) -> Json:
        return self._head | {"content": list(map(self._filled, self._blocks)), "usage": self._counts()} | self._ending

    def _start(self) -> list[Json]:
        """It waits for the first token, which tells how much of the prompt was cached."""
        has_started, self._has_started = self._has_started, True
        return [] if has_started else [{"type": "message_start", "message": self.whole()}]

    def _messages(self, event: Event) -> list[Json]:
        match event:
            case Text(kind, text):
                goes_on = self._is_open and self._blocks[-1].empty is _EMPTY_BLOCKS[kind]
                return [*([] if goes_on else self._begin(_EMPTY_BLOCKS[kind])), *self._extend(text)]
            case CallBegun(id, name):
                return self._begin({"type": "tool_use", "id": id, "name": name, "input": {}})
            case Arguments(text):
                return self._extend(text)
            case CallEnded():
                return self._close()
            case Ended(cause, stop):
                self._ending = {"stop_reason": _STOP_REASONS[cause], "stop_sequence": stop}
                ending = {"type": "message_delta", "delta": self._ending, "usage": self._counts()}
                return [*self._close(), ending, {"type": "message_stop"}]

    def _begin(self, empty: Json) -> list[Json]:
        closing = self._close()
        self._blocks.append(_Block(empty, []))
        self._is_open = True
        return [*closing, self._block_event("start", content_block=empty)]

    def _extend(self, text: str) -> list[Json]:
        block = self._blocks[-1]
        block.pieces.append(text)
        match block.empty["type"]:
            case "text":
                return [self._delta("text", text=text)]
            case "tool_use":
                return [self._delta("input_json", partial_json=text)]
        return [self._delta("thinking", thinking=text)] if self._shows_thinking else []

    def _close(self) -> list[Json]:
        was_open, self._is_open = self._is_open, False
        if not was_open:
            return []
        block = self._blocks[-1]
        signing = [self._delta("signature", signature=self._signature(block))] if "signature" in block.empty else []
        return [*signing, self._block_event("stop")]

    def _filled(self, block: _Block) -> Json:
        text = "".join(block.pieces)
        match block.empty["type"]:
            case "text":
                return block.empty | {"text": text}
            case "tool_use":  # of a call that is not whole, the arguments that are, as the SDK reads its stream
                return block.empty | {"input": _arguments(text)}
        return block.empty | {"thinking": text if self._shows_thinking else "", "signature": self._signature(block)}

    def _signature(self, block: _Block) -> str:
        """Thinking that is not shown comes back in it."""
        return sealed("" if self._shows_thinking else "".join(block.pieces))

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._block_event("delta", delta={"type": f"{kind}_delta", **fields})

    def _block_event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _arguments(text: str) -> object:
    try:
        return from_json(text, allow_partial=True)
    except (ValueError, TypeError):  # half of a surrogate pair, or nesting past that parser's depth
        return {}
