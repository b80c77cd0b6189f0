"""A response, whole or as events."""

import itertools
import time
import uuid
from collections.abc import Callable

from foredraft.server.api.answers import Json
from foredraft.server.api.delivery import Writer
from foredraft.server.api.responses import schema
from foredraft.server.api.responses.items import CustomCallItem, FunctionCallItem, Item, MessageItem, ReasoningItem
from foredraft.server.api.responses.tools import Tools
from foredraft.server.errors import ApiError
from foredraft.tasks.events import (
    Arguments,
    CallBegun,
    CallEnded,
    Ended,
    Event,
    Progress,
    Text,
    Usage,
    logprob_entry,
)

_ECHOED = {"instructions", "previous_response_id", "tool_choice", "parallel_tool_calls", "reasoning", "text", "store"}
_ECHOED |= {"max_output_tokens", "temperature", "top_p", "top_logprobs", "metadata", "user", "prompt_cache_key"}


class ResponseWriter(Writer):
    def __init__(
        self, body: schema.ResponseRequest, tools: Tools, usage: Usage, model: str, on_end: Callable[[Json], None]
    ) -> None:
        """`on_end` gets the whole response before the client does, which may go on from it at once."""
        self._body = body
        self._tools = tools
        self._usage = usage
        self._on_end = on_end
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._head |= _echo(body)
        self._state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}
        self._items: list[Item] = []
        self._open: Item | None = None
        self._unsent_logprobs: list[Json] = []
        self._numbers = itertools.count()

    def begin(self) -> list[Json]:
        return [self._snapshot("created"), self._snapshot("in_progress")]

    def add(self, progress: Progress) -> list[Json]:
        self._unsent_logprobs += map(logprob_entry, progress.output.logprobs)
        return [message for event in progress.events for message in self._messages(event)]

    def fail(self, error: ApiError) -> list[Json]:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self._state |= {"status": "failed", "error": {"code": code, "message": error.sentence}}
        return [self._snapshot("failed")]

    def keep_alive(self) -> str:
        """Codex counts only events, and not comments."""
        return self.framed([self._snapshot("in_progress")])

    def whole(self) -> Json:
        return self._head | self._state | {"output": [item.whole() for item in self._items]}

    def framed(self, messages: list[Json]) -> str:
        return super().framed([message | {"sequence_number": next(self._numbers)} for message in messages])

    def _messages(self, event: Event) -> list[Json]:
        match event:
            case Text(kind, text):
                is_open = isinstance(self._open, ReasoningItem if kind == "reasoning" else MessageItem)
                return [*([] if is_open else self._begin(self._text_item(kind))), *self._items[-1].add(text)]
            case CallBegun(id, name):
                callee = self._tools.callee(name)
                return self._begin(
                    (CustomCallItem if callee.is_custom else FunctionCallItem)(len(self._items), id, callee)
                )
            case Arguments(text):
                return self._items[-1].add(text)
            case CallEnded(is_whole):
                return self._close("completed" if is_whole else "incomplete")
            case Ended(cause):
                return self._end("incomplete" if cause in ("limit", "context") else "completed")

    def _text_item(self, kind: str) -> Item:
        if kind != "reasoning":
            return MessageItem(len(self._items), self._unsent_logprobs)
        options, with_seal = self._body.reasoning, "reasoning.encrypted_content" in self._body.include
        as_summary = bool(options.summary or options.generate_summary)
        return ReasoningItem(len(self._items), as_summary=as_summary, with_seal=with_seal)

    def _begin(self, item: Item) -> list[Json]:
        closing = self._close("completed")
        self._items.append(item)
        self._open = item
        return closing + item.begin()

    def _close(self, status: str) -> list[Json]:
        item, self._open = self._open, None
        return item.end(status) if item else []

    def _end(self, status: str) -> list[Json]:
        closing, usage = self._close(status), self._usage
        self._state["status"] = status
        self._state["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        if status == "incomplete":
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        last = self._snapshot(status)
        self._on_end(last["response"])
        return [*closing, last]

    def _snapshot(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self.whole()}


def _echo(body: schema.ResponseRequest) -> Json:
    """Its tools are those that the model was told of."""
    tools = [tool for tool in body.tools if not isinstance(tool, schema.HostedTool)]
    return body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
        "tools": [tool.model_dump(by_alias=True, exclude_none=True) for tool in tools],
        "truncation": "disabled",
    }
