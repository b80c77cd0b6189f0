"""A reply in Ollama's shapes, whole or as lines of JSON."""

import json
import time
from datetime import UTC, datetime

from foredraft.server.api.answers import Json, dumps
from foredraft.server.api.delivery import Writer
from foredraft.server.api.generation import Generation
from foredraft.server.api.ollama import schema
from foredraft.server.api.ollama.errors import error_body
from foredraft.server.errors import ApiError
from foredraft.tasks.events import Arguments, CallBegun, Ended, Progress, Text, logprob_entry


def line(body: schema.Sampling, model: str, content: str = "", **others: object) -> Json:
    """`others` are the thinking and the calls, which are left out if they are empty."""
    head = {"model": model, "created_at": timestamp(time.time()), "done": False}
    given = {name: value for name, value in others.items() if value}
    if isinstance(body, schema.ChatRequest):
        return head | {"message": {"role": "assistant", "content": content} | given}
    return head | {"response": content} | given


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class LineWriter(Writer):
    """Its generation must give whole calls, since their arguments are an object here."""

    media_type = "application/x-ndjson"

    def __init__(self, body: schema.Sampling, generation: Generation, model: str) -> None:
        self._body = body
        self._generation = generation
        self._model = model
        self._texts = {"content": list[str](), "reasoning": list[str]()}
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._first_token_at: float | None = None
        self._ending: Json = {}

    def add(self, progress: Progress) -> list[Json]:
        self._first_token_at = self._first_token_at or time.monotonic()
        num_sent, num_calls = {kind: len(parts) for kind, parts in self._texts.items()}, len(self._calls)
        for event in progress.events:
            match event:
                case Text(kind, text):
                    self._texts[kind].append(text)
                case CallBegun(id, name):
                    self._calls.append({"id": id, "function": {"index": len(self._calls), "name": name}})
                case Arguments(text):
                    self._calls[-1]["function"]["arguments"] = json.loads(text)
                case Ended(cause):
                    reason = "length" if cause in ("limit", "context") else "stop"
                    self._ending = {"done": True, "done_reason": reason} | self._figures(self._first_token_at)
        logprobs = list(map(logprob_entry, progress.output.logprobs))
        self._logprobs += logprobs
        texts = {kind: parts[num_sent[kind] :] for kind, parts in self._texts.items()}
        calls = self._calls[num_calls:]
        lines = [self._line(texts, calls, logprobs)] if any(texts.values()) or calls or logprobs else []
        # Many clients read no text from the last line.
        return [*lines, line(self._body, self._model) | self._ending] if self._ending else lines

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def keep_alive(self) -> str:
        return self.framed([line(self._body, self._model)])

    def whole(self) -> Json:
        return self._line(self._texts, self._calls, self._logprobs) | self._ending

    def framed(self, messages: list[Json]) -> str:
        return "".join(f"{dumps(message)}\n" for message in messages)

    def _line(self, texts: dict[str, list[str]], calls: list[Json], logprobs: list[Json]) -> Json:
        content, thinking = "".join(texts["content"]), "".join(texts["reasoning"])
        fields = line(self._body, self._model, content, thinking=thinking, tool_calls=calls)
        return fields | ({"logprobs": logprobs} if logprobs else {})

    def _figures(self, first_token_at: float) -> Json:
        body, generation, now = self._body, self._generation, time.monotonic()
        figures: Json = {
            "total_duration": _nanoseconds(now - generation.started),
            "load_duration": 0,
            "prompt_eval_count": generation.usage.prompt,
            "prompt_eval_cached_count": generation.usage.cached,
            "prompt_eval_duration": _nanoseconds(first_token_at - generation.started),
            "eval_count": generation.usage.completion,
            "eval_duration": _nanoseconds(now - first_token_at),
        }
        if isinstance(body, schema.GenerateRequest) and not (body.raw or body.images):
            figures["context"] = generation.accepted.prompt_tokens[0] + generation.token_ids[0]
        return figures


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))
