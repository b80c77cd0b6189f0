"""What happens in a reply, in no API's words."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from foredraft.chat.fragments import Abandoned, Fragment
from foredraft.chat.parsing import Call, Parser, Part, Text
from foredraft.tasks.outputs import Accepted, Output, Scored
from foredraft.tasks.task import Chat, Generate

__all__ = [
    "Arguments",
    "CallBegun",
    "CallEnded",
    "Cause",
    "Ended",
    "Event",
    "Narrator",
    "Progress",
    "Text",
    "Usage",
    "logprob_entry",
]

Cause = Literal["end", "calls", "stop", "limit", "context"]
"""The model ended its turn, without or with calls; it wrote a stop string; `max_tokens` or the context was full."""


class CallBegun(NamedTuple):
    """Nothing but its `Arguments` comes before its `CallEnded`."""

    id: str
    name: str


class Arguments(NamedTuple):
    text: str  # of JSON


class CallEnded(NamedTuple):
    is_whole: bool  # otherwise its arguments stop inside a string, and so are no JSON


class Ended(NamedTuple):
    cause: Cause
    stop: str | None = None


Event = Text | CallBegun | Arguments | CallEnded | Ended


class Progress(NamedTuple):
    """What one step added to one choice."""

    events: list[Event]
    output: Output


@dataclass
class Usage:
    """In tokens, of all choices so far."""

    prompt: int
    cached: int = 0  # of the prompt's
    completion: int = 0
    reasoning: int = 0  # of the completion's
    drafted: int = 0
    accepted: int = 0
    predicted: int = 0  # of the drafted ones
    predicted_accepted: int = 0


class Narrator:
    """From one choice's outputs to its events. A raw prompt's continuation has no parser."""

    @classmethod
    def of(cls, task: Generate, accepted: Accepted, *, whole_calls: bool) -> Self:
        chat, parser = task.prompts, None
        if isinstance(chat, Chat):
            continued = chat.continue_final_message
            parser = accepted.format.parser(
                accepted.thinking, chat.toolbox, continued=continued, fragments=not whole_calls
            )
        return cls(parser, task.params.max_tokens)

    def __init__(self, parser: Parser | None, max_tokens: int | None) -> None:
        self._parser = parser
        self._max_tokens = max_tokens
        self._num_tokens = 0
        self._fragments: list[Fragment] = []  # of the call that is open
        self._has_called = False

    def events(self, output: Output) -> list[Event]:
        self._num_tokens += len(output.token_ids)
        events = [event for part in self._parts(output) for event in self._events_of(part)]
        return [*events, self._ending(output)] if output.finish_reason else events

    def _parts(self, output: Output) -> Iterable[Part]:
        if self._parser:
            return self._parser.feed(output.text, last=output.finish_reason is not None)
        return [Text("content", output.text)]

    def _events_of(self, part: Part) -> Iterator[Event]:
        match part:
            case Text(text=text) if text:
                yield part
            case Fragment(name, text):
                if not self._fragments:
                    yield _begun(name)
                self._fragments.append(part)
                yield Arguments(text)
            case Abandoned():
                self._fragments = []
                yield CallEnded(is_whole=False)
            case Call():
                yield from self._rest_of(part)

    def _rest_of(self, call: Call) -> Iterator[Event]:
        """A call differs from its fragments if it gives one key twice. Then it begins anew."""
        fragments, self._fragments = self._fragments, []
        sent = "".join(fragment.text for fragment in fragments)
        if fragments and not (fragments[0].name == call.name and call.arguments.startswith(sent)):
            yield CallEnded(is_whole=False)
            sent = ""
        if not sent:
            yield _begun(call.name)
        self._has_called = True
        yield Arguments(call.arguments[len(sent) :])
        yield CallEnded(is_whole=True)

    def _ending(self, output: Output) -> Ended:
        if output.finish_reason == "length":
            return Ended("limit" if self._num_tokens == self._max_tokens else "context")
        if self._has_called:
            return Ended("calls")
        return Ended("end" if output.stop is None else "stop", output.stop)


def _begun(name: str) -> CallBegun:
    return CallBegun(f"call_{uuid.uuid4().hex[:24]}", name)


def logprob_entry(scored: Scored) -> dict[str, Any]:
    """Every API that has logprobs gives them so."""

    def entry(each: Scored) -> dict[str, Any]:
        return {"token": each.token.decode(errors="replace"), "logprob": each.logprob, "bytes": list(each.token)}

    return entry(scored) | {"top_logprobs": list(map(entry, scored.best))}
