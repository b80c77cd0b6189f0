"""One salt's newest replies with the target's states, and whether they are worth a round of learning."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from foredraft.adapt.samples import Sample

MOST_BYTES = 256_000_000

_HELD_OUT_EVERY = 4
_HELD_OUT_SHARE = 0.35  # of the room, at most
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 5, 24
_FIRST_TOKENS = 2000  # of new replies, before a round
_MOST_DOUBLINGS = 5  # of that, one for each round in a row that has lost
_REMEMBERED_PROMPTS = 4096


@dataclass(frozen=True, eq=False)
class Served:
    prompt_hash: int
    num_prompt_tokens: int
    tokens: Tensor
    states: Tensor
    page_ends: Mapping[bytes, int] = field(default_factory=dict)  # the row after each page, by its prefix key
    number: int = 0  # among its salt's replies

    @property
    def sample(self) -> Sample:
        return Sample(self.num_prompt_tokens, self.tokens, self.states.__getitem__)

    @property
    def is_held_out(self) -> bool:
        return self.number % _HELD_OUT_EVERY == 1


@dataclass
class Tally:
    """All that must outlast a restart, beside the replies."""

    num_replies: int = 0
    num_new_tokens: int = 0  # since the last round
    num_losses: int = 0  # since the last win
    num_learned: int = 0  # the replies with a number below it have been in a round that won


class Traffic:
    def __init__(self, salt: bytes) -> None:
        self.salt = salt
        self.tally = Tally()
        self.replies: list[Served] = []  # the oldest first
        self.is_in_use = False  # by a round, so that dropping a reply would free nothing
        self._prompts: dict[int, None] = {}

    @property
    def learned(self) -> list[Served]:
        return [reply for reply in self.replies if not reply.is_held_out]

    @property
    def held_out(self) -> list[Served]:
        return [reply for reply in self.replies if reply.is_held_out]

    @property
    def is_ripe(self) -> bool:
        wanted = _FIRST_TOKENS << min(self.tally.num_losses, _MOST_DOUBLINGS)
        return self.tally.num_new_tokens >= wanted and len(self.held_out) >= _FEWEST_HELD_OUT and bool(self.learned)

    def add(self, reply: Served) -> None:
        """Only a prompt's first reply counts, or a second might be learned while its twin is held out."""
        if reply.prompt_hash in self._prompts or (self.is_in_use and _num_bytes([*self.replies, reply]) > MOST_BYTES):
            return
        self._prompts[reply.prompt_hash] = None
        if len(self._prompts) > _REMEMBERED_PROMPTS:
            del self._prompts[next(iter(self._prompts))]
        self.replies.append(replace(reply, number=self.tally.num_replies))
        self.tally.num_replies += 1
        self.tally.num_new_tokens += len(reply.tokens) - reply.num_prompt_tokens
        if not self.is_in_use:
            self._trim()

    def restore(self, replies: list[Served], tally: Tally) -> None:
        """What an earlier run left comes before what this one has seen so far."""
        newer = self.replies
        self.replies = replies
        self.tally = tally
        tally.num_replies = max([tally.num_replies, *(reply.number + 1 for reply in replies)])
        self._prompts = dict.fromkeys(reply.prompt_hash for reply in replies)
        for reply in newer:
            self.add(reply)

    def states_before(self, page_key: bytes) -> Tensor | None:
        """Those up to a page's end, as far back as some reply has them."""
        for reply in reversed(self.replies):
            if end := reply.page_ends.get(page_key):
                return reply.states[:end]
        return None

    def settle(self, num_tokens: int, learned: list[Served], *, has_won: bool) -> None:
        """After a round that so many new tokens had earned.

        A winner keeps only a part of its change, so a reply is learned again. It leaves with its second win.
        """
        self.tally.num_new_tokens -= num_tokens
        self.tally.num_losses = 0 if has_won else self.tally.num_losses + 1
        if has_won:
            first = self.tally.num_learned
            self.replies = [reply for reply in self.replies if reply.is_held_out or reply.number >= first]
            self.tally.num_learned = learned[-1].number + 1
        self.let_go()

    def let_go(self) -> None:
        self.is_in_use = False
        self._trim()

    def _trim(self) -> None:
        held_out = _newest(self.held_out[-_MOST_HELD_OUT:], _HELD_OUT_SHARE * MOST_BYTES)
        learned = _newest(self.learned, MOST_BYTES - _num_bytes(held_out))
        self.replies = sorted([*held_out, *learned], key=lambda reply: reply.number)


def most_rows(row_bytes: int) -> int:
    """Of one reply with its context, so that enough held-out ones fit."""
    return int(_HELD_OUT_SHARE * MOST_BYTES) // (_FEWEST_HELD_OUT * row_bytes)


def _newest(replies: list[Served], num_bytes: float) -> list[Served]:
    totals = itertools.accumulate(reply.states.nbytes for reply in reversed(replies))
    return replies[sum(total > num_bytes for total in totals) :]


def _num_bytes(replies: list[Served]) -> int:
    return sum(reply.states.nbytes for reply in replies)
