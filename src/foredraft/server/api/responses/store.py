"""Responses that a later request may go on from. They lie in the front's memory, so every replica can serve it."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.chat.tools import Message
from foredraft.server.api.answers import Json, dumps
from foredraft.server.errors import ApiError

_BYTES_PER_RECORD = 400  # what Python adds to each text that is kept


@dataclass(frozen=True)
class Stored:
    """As JSON, whose size is its memory."""

    response: str
    turns: str  # the whole conversation, so that no response needs an earlier one
    items: dict[str, str]  # its output, by id

    @property
    def num_bytes(self) -> int:
        return sum(len(text) + _BYTES_PER_RECORD for text in (self.response, self.turns, *self.items.values()))


class Store:
    """One key's. The response that was used longest ago goes first."""

    def __init__(self, most_bytes: int) -> None:
        self.num_bytes = 0
        self._most_bytes = most_bytes
        self._responses = OrderedDict[str, Stored]()
        self._owners: dict[str, str] = {}  # a response's id, by an item's

    def put(self, response: Json, turns: Sequence[Message]) -> None:
        stored = Stored(dumps(response), dumps(turns), {item["id"]: dumps(item) for item in response["output"]})
        if stored.num_bytes > self._most_bytes:
            return
        self._responses[response["id"]] = stored
        self._owners.update(dict.fromkeys(stored.items, str(response["id"])))
        self.num_bytes += stored.num_bytes
        while self.num_bytes > self._most_bytes:
            self.delete(next(iter(self._responses)))

    def get(self, id: str, param: str | None = None) -> Stored:
        if id not in self._responses:
            raise _missing(id, param)
        self._responses.move_to_end(id)
        return self._responses[id]

    def item(self, id: str, param: str) -> str:
        if id not in self._owners:
            raise _missing(id, param)
        return self.get(self._owners[id]).items[id]

    def delete(self, id: str) -> None:
        stored = self.get(id)
        del self._responses[id]
        self.num_bytes -= stored.num_bytes
        for item_id in stored.items:
            del self._owners[item_id]


def _missing(id: str, param: str | None) -> ApiError:
    message = f"{id[:100]} is not stored, or no longer (--max-stored-bytes); send the whole conversation"
    return ApiError(message, param, 404, "previous_response_not_found" if param == "previous_response_id" else None)
