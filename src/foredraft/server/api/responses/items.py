"""The items of a response's output, each with the events that begin it, add to it and end it."""

import uuid
from abc import ABC, abstractmethod

from foredraft.server.api.answers import Json
from foredraft.server.api.responses.tools import Callee, custom_input
from foredraft.server.api.transcript import sealed


class Item(ABC):
    def __init__(self, prefix: str, index: int) -> None:
        self.status = "in_progress"
        self._id = f"{prefix}_{uuid.uuid4().hex}"
        self._index = index
        self._pieces: list[str] = []

    def begin(self) -> list[Json]:
        return [self._whole_event("added"), *self._opening()]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._delta(text)]

    def end(self, status: str) -> list[Json]:
        self.status = status
        return [*self._closing(), self._whole_event("done")]

    def whole(self) -> Json:
        return {"id": self._id, "status": self.status} | self._fields()

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _opening(self) -> list[Json]:
        return []

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    @abstractmethod
    def _closing(self) -> list[Json]: ...

    @abstractmethod
    def _fields(self) -> Json: ...

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "item_id": self._id, "output_index": self._index, **fields}

    def _whole_event(self, name: str) -> Json:
        return {"type": f"response.output_item.{name}", "output_index": self._index, "item": self.whole()}


class MessageItem(Item):
    def __init__(self, index: int, unsent_logprobs: list[Json]) -> None:
        """Each delta empties `unsent_logprobs`."""
        super().__init__("msg", index)
        self._unsent_logprobs = unsent_logprobs
        self._logprobs: list[Json] = []

    def _opening(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part())]

    def _delta(self, text: str) -> Json:
        logprobs = self._unsent_logprobs.copy()
        self._unsent_logprobs.clear()
        self._logprobs += logprobs
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _closing(self) -> list[Json]:
        return [
            *([self._delta("")] if self._unsent_logprobs else []),
            self._event("output_text.done", content_index=0, text=self._text, logprobs=self._logprobs),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()] if self._pieces else []}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": self._logprobs.copy()}


class ReasoningItem(Item):
    def __init__(self, index: int, *, as_summary: bool, with_seal: bool) -> None:
        """A client that asks for a summary shows only that, so it gets the whole reasoning as one."""
        super().__init__("rs", index)
        self._with_seal = with_seal
        self._field = "summary" if as_summary else "content"
        self._part_type = "summary_text" if as_summary else "reasoning_text"
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"
        self._place = {f"{self._field}_index": 0}

    def _opening(self) -> list[Json]:
        return [self._event(f"{self._part_event}.added", part=self._part(), **self._place)]

    def _delta(self, text: str) -> Json:
        return self._event(f"{self._text_event}.delta", delta=text, **self._place)

    def _closing(self) -> list[Json]:
        return [
            self._event(f"{self._text_event}.done", text=self._text, **self._place),
            self._event(f"{self._part_event}.done", part=self._part(), **self._place),
        ]

    def _fields(self) -> Json:
        fields: Json = {"type": "reasoning", "summary": [], self._field: [self._part()] if self._pieces else []}
        return fields | ({"encrypted_content": sealed(self._text)} if self._with_seal and self._pieces else {})

    def _part(self) -> Json:
        return {"type": self._part_type, "text": self._text}


class FunctionCallItem(Item):
    def __init__(self, index: int, call_id: str, callee: Callee) -> None:
        super().__init__("fc", index)
        self._naming = _naming(call_id, callee)

    def _delta(self, text: str) -> Json:
        return self._event("function_call_arguments.delta", delta=text)

    def _closing(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._naming["name"], arguments=self._text)]

    def _fields(self) -> Json:
        return {"type": "function_call", "arguments": self._text} | self._naming


class CustomCallItem(Item):
    def __init__(self, index: int, call_id: str, callee: Callee) -> None:
        super().__init__("ctc", index)
        self._naming = _naming(call_id, callee)
        self._arguments: list[str] = []

    def add(self, text: str) -> list[Json]:
        """Half of a text is still a text, which a client would run. So the input waits until the call is whole."""
        self._arguments.append(text)
        return []

    def end(self, status: str) -> list[Json]:
        delta = super().add(custom_input("".join(self._arguments))) if status == "completed" else []
        return [*delta, *super().end(status)]

    def _delta(self, text: str) -> Json:
        return self._event("custom_tool_call_input.delta", delta=text)

    def _closing(self) -> list[Json]:
        return [self._event("custom_tool_call_input.done", input=self._text)]

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", "input": self._text} | self._naming


def _naming(call_id: str, callee: Callee) -> Json:
    return {"call_id": call_id, "name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
