"""One choice of a response in OpenAI's shapes. A whole choice is the sum of its chunks, so the two cannot differ."""

import codecs
from collections.abc import Sequence
from typing import Any, Protocol

from foredraft.server.api.answers import Json
from foredraft.tasks.events import Arguments, CallBegun, Ended, Progress, Text, logprob_entry
from foredraft.tasks.outputs import Scored

_FINISH_REASONS = {"end": "stop", "stop": "stop", "calls": "tool_calls", "limit": "length", "context": "length"}


class Choice(Protocol):
    def add(self, progress: Progress) -> Json:
        """Its chunk."""

    def whole(self) -> Json: ...


class ChatChoice:
    def __init__(self, with_logprobs: bool, with_reasoning: bool = True) -> None:
        self._with_reasoning = with_reasoning
        self._texts = {"content": list[str](), "reasoning": list[str]()}
        self._calls: list[tuple[CallBegun, list[str]]] = []  # with the pieces of their arguments
        self._logprobs: list[Json] | None = [] if with_logprobs else None
        self._finish_reason: str | None = None
        self._begun = False

    def add(self, progress: Progress) -> Json:
        num_sent = {kind: len(parts) for kind, parts in self._texts.items()}
        calls: dict[int, Json] = {}  # by index
        for event in progress.events:
            match event:
                case Text(kind, text) if self._with_reasoning or kind != "reasoning":
                    self._texts[kind].append(text)
                case CallBegun():
                    calls[len(self._calls)] = _call(event, "")
                    self._calls.append((event, []))
                case Arguments(text):
                    self._calls[-1][1].append(text)
                    call = calls.setdefault(len(self._calls) - 1, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                case Ended(cause):
                    self._finish_reason = _FINISH_REASONS[cause]
        texts = {kind: "".join(parts[num_sent[kind] :]) for kind, parts in self._texts.items()}
        delta = _message(texts, [{"index": index} | call for index, call in calls.items()])
        delta = ({} if self._begun else {"role": "assistant"}) | delta
        self._begun = True
        entries = list(map(logprob_entry, progress.output.logprobs))
        if self._logprobs is not None:
            self._logprobs += entries
        return {"delta": delta} | self._ending(entries)

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None if self._calls else "", "refusal": None}
        texts = {kind: "".join(parts) for kind, parts in self._texts.items()}
        calls = [_call(begun, "".join(pieces)) for begun, pieces in self._calls]
        return {"message": message | _message(texts, calls)} | self._ending(self._logprobs)

    def _ending(self, entries: list[Json] | None) -> Json:
        logprobs = None if self._logprobs is None else {"content": entries, "refusal": None}
        return {"logprobs": logprobs, "finish_reason": self._finish_reason}


def _message(texts: dict[str, str], calls: list[Json]) -> Json:
    """Clients look for the reasoning under either of two names."""
    fields = texts | {"reasoning_content": texts["reasoning"], "tool_calls": calls}
    return {key: value for key, value in fields.items() if value}


def _call(begun: CallBegun, arguments: str) -> Json:
    return {"id": begun.id, "type": "function", "function": {"name": begun.name, "arguments": arguments}}


class TextChoice:
    def __init__(self, echoed: str, with_logprobs: bool) -> None:
        self._unsent = echoed
        self._texts: list[str] = []
        self._columns: dict[str, list[Any]] | None = None
        if with_logprobs:
            self._columns = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        self._finish_reason: str | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def add(self, progress: Progress) -> Json:
        output = progress.output
        text, self._unsent = self._unsent + output.text, ""
        self._texts.append(text)
        self._finish_reason = output.finish_reason
        columns = None
        if self._columns is not None:
            columns = self._columns_of([*output.prompt_logprobs, *output.logprobs])
            for name, values in columns.items():
                self._columns[name] += values
        return {"text": text, "logprobs": columns, "finish_reason": output.finish_reason}

    def whole(self) -> Json:
        return {"text": "".join(self._texts), "logprobs": self._columns, "finish_reason": self._finish_reason}

    def _columns_of(self, entries: Sequence[Scored]) -> dict[str, list[Any]]:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(entry.token)) if entry.shown else 0
        return {
            "tokens": [_spelled(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None if entry.logprob is None else {_spelled(each.token): each.logprob for each in (*entry.best, entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _spelled(token: bytes) -> str:
    """Part of a character is written as OpenAI writes it, which keeps such tokens apart as keys."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
