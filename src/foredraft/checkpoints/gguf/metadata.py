"""The keys in a GGUF file's header."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from foredraft.core.errors import CheckpointError

T = TypeVar("T")

_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}


class Metadata(Mapping[str, Any]):
    """Plain Python values. Each is decoded when it is first asked for, since most starts need no vocabulary."""

    def __init__(self, name: str, decoders: Mapping[str, Callable[[], Any]]) -> None:
        self._name = name
        self._decoders = decoders
        self._values: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._decoders[key]()
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._decoders

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoders)

    def __len__(self) -> int:
        return len(self._decoders)

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.needed(key, kind) if key in self else None

    def needed(self, key: str, kind: type[T]) -> T:
        if key not in self:
            raise CheckpointError(f"{self._name} lacks the key {key}; convert the model again")
        value = self[key]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.wrong(key, _KIND_NAMES[kind])
        return value

    def listed(self, key: str, kind: type[T]) -> list[T] | None:
        """All the items of an array have one type."""
        items = self.optional(key, list)
        if items and type(items[0]) is not kind:
            raise self.wrong(key, f"a list in which each item is {_KIND_NAMES[kind]}")
        return items

    def wrong(self, key: str, demand: str) -> CheckpointError:
        return CheckpointError(f"{key} in {self._name} must be {demand}, not {reprlib.repr(self[key])}")
