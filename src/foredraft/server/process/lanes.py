"""The threads that prepare tasks beside the engine's loop, in lanes, so that no cheap task waits for a slow one."""

import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from typing import Any

from foredraft.tasks.task import Chat, Generate, Task, Tokenize

_THREADS, _CLIENT_THREADS = 4, 2  # of a lane, and of those the most that one client has
_SMALL_CHARACTERS = 20_000  # prepared in a few milliseconds
_ITEM_CHARACTERS, _CHOICE_CHARACTERS = 8, 100  # what these count as
_NICENESS = 5  # a quarter of a core that the passes want too


class Kind(Enum):
    SMALL = "small"
    GRAMMAR = "grammar"  # small too, but a few characters of a pattern can take long
    LARGE = "large"
    IMAGES = "images"

    @classmethod
    def of(cls, task: Task) -> "Kind":
        prompt = task.prompts if isinstance(task, Generate) else task.prompt if isinstance(task, Tokenize) else None
        chat = prompt if isinstance(prompt, Chat) else None
        num_choices = task.num_choices if isinstance(task, Generate) else 1
        if chat and chat.image_parts:
            return cls.IMAGES
        if _exceeds(task, _SMALL_CHARACTERS - num_choices * _CHOICE_CHARACTERS):
            return cls.LARGE
        return (
            cls.GRAMMAR if isinstance(task, Generate) and (task.output_format or (chat and chat.toolbox)) else cls.SMALL
        )


class Lane:
    """Clients take turns at its threads. Only the loop's thread calls it."""

    def __init__(self, kind: Kind, on_done: Callable[[int, Future[Any]], None]) -> None:
        """`on_done` gets a job's id and its outcome, on any thread. The loop must then call `finish`."""
        yields = kind in (Kind.LARGE, Kind.IMAGES)
        self._pool = ThreadPoolExecutor(_THREADS, kind.value, _yield_to_the_passes if yields else None)
        self._on_done = on_done
        self._waiting: dict[str, dict[int, Callable[[], object]]] = {}  # by client, in the order of their turns
        self._running = Counter[str]()

    def add(self, client: str, id: int, prepare: Callable[[], object]) -> None:
        self._waiting.setdefault(client, {})[id] = prepare
        self._start_next()

    def withdraw(self, client: str, id: int) -> bool:
        """Whether it had not begun."""
        waiting = self._waiting.get(client, {})
        withdrawn = waiting.pop(id, None) is not None
        if not waiting:
            self._waiting.pop(client, None)
        return withdrawn

    def finish(self, client: str) -> None:
        self._running -= {client: 1}
        self._start_next()

    def _start_next(self) -> None:
        ready = (client for client in self._waiting if self._running[client] < _CLIENT_THREADS)
        if (
            self._running.total() == _THREADS
            or (client := min(ready, key=self._running.__getitem__, default=None)) is None
        ):
            return
        waiting = self._waiting.pop(client)
        prepare = waiting.pop(id := next(iter(waiting)))
        if waiting:
            self._waiting[client] = waiting
        self._running[client] += 1
        self._pool.submit(prepare).add_done_callback(partial(self._on_done, id))


def _yield_to_the_passes() -> None:
    """Only on Linux has a thread a priority of its own. PyTorch's threads for a vision tower inherit it."""
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)


def _exceeds(value: object, characters: int) -> bool:
    """Looks at no more of it than that."""
    return any(total > characters for total in itertools.accumulate(_sizes(value)))


def _sizes(value: object) -> Iterator[int]:
    if isinstance(value, str | bytes):
        yield _ITEM_CHARACTERS + len(value)
        return
    yield _ITEM_CHARACTERS
    parts: Iterable[object] = ()
    if is_dataclass(value):
        parts = (getattr(value, field.name) for field in fields(value))
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, Sequence):
        parts = value
    for part in parts:
        yield from _sizes(part)
