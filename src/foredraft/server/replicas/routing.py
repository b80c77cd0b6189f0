"""Which replica takes a task: the one that has read its beginning, or else the one with the most room."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from foredraft.tasks.task import Chat, Generate, Task

_REMEMBERED = 100_000  # prompts
_PIECE_CHARACTERS, _PIECE_TOKENS = 128, 32  # about a page


class Router:
    """Only whole prompts are remembered, so conversations that share a system message still spread out."""

    def __init__(self) -> None:
        self._homes = OrderedDict[int, int]()  # by a prompt's hash, the longest unused first
        self._turns = itertools.count(1)
        self._last_chosen: dict[int, int] = {}

    def choose(self, task: Task, free_seats: Mapping[int, int]) -> int:
        """A task leaves its home only where it would have to wait while another replica has a seat."""
        salt = hash(task.cache_salt) if isinstance(task, Generate) else 0
        _, *beginnings = itertools.accumulate(_pieces(task), lambda before, piece: hash((before, piece)), initial=salt)
        home = next((self._homes[key] for key in reversed(beginnings) if key in self._homes), None)
        chosen = max(free_seats, key=lambda number: (free_seats[number], -self._last_chosen.get(number, 0)))
        if home is not None and home in free_seats and not free_seats[home] <= 0 < free_seats[chosen]:
            chosen = home
        self._last_chosen[chosen] = next(self._turns)
        if beginnings:
            self._homes[beginnings[-1]] = chosen
            self._homes.move_to_end(beginnings[-1])
            if len(self._homes) > _REMEMBERED:
                self._homes.popitem(last=False)
        return chosen

    def forget(self, replica: int) -> None:
        self._homes = OrderedDict((key, home) for key, home in self._homes.items() if home != replica)


def _pieces(task: Task) -> Iterable[int]:
    if not isinstance(task, Generate):
        return ()
    if isinstance(task.prompts, Chat):
        return (hash((message["role"], repr(message["content"]))) for message in task.prompts.messages)
    prompt = task.prompts[0]
    size = _PIECE_CHARACTERS if isinstance(prompt, str) else _PIECE_TOKENS
    return (hash(tuple(prompt[end - size : end])) for end in range(size, len(prompt) + 1, size))
