"""A request's state between its prompt and its completion."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foredraft.core.positions import TEXT_ONLY, Timeline

_SIZE_LIMITS = 16, 256  # the most tokens of a short reply, and of a medium one

Queue = tuple[str, int]  # one client's jobs of one size


class Share(NamedTuple):
    """Whose part of the engine a request takes. Clients get even parts, and so do a client's jobs of one size.

    The programs of one machine are one client, so sizes keep a short reply from waiting for another's long ones.
    """

    client: str = ""
    size: int = 0  # the class of its `max_tokens`
    job: int = 0  # the requests that were asked for together

    @classmethod
    def of(cls, client: str, job: int, max_tokens: int | None) -> "Share":
        return cls(client, bisect.bisect_left(_SIZE_LIMITS, max_tokens or math.inf), job)

    @property
    def queue(self) -> Queue:
        return self.client, self.size


ONE_JOB = Share()


@dataclass(eq=False)
class Request:
    """The scheduler's view of a sequence. Tokens from `num_cached` on have not been read by the target."""

    id: int
    tokens: list[int]  # the prompt, then the reply
    num_prompt_tokens: int
    max_length: int  # of `tokens`
    speculate: bool  # whether the drafter follows it
    max_draft_tokens: int = 0
    timeline: Timeline = TEXT_ONLY
    share: Share = ONE_JOB
    cache_salt: bytes = b""  # nothing that is cached or learned from it serves a request with another salt
    learning_salt: bytes = b""  # the same for the drafters, which may be told to share even less
    reuses_prefix: bool = True
    drafts_vary: bool = False  # whether a planner sizes its drafts, from the rows and pages that a pass has to spare
    num_cached: int = 0
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    num_published: int = 0  # of its pages, those that the prefix cache has been offered
    num_known_pages: int = 0  # of its pages, those that an earlier request had when it was admitted
    last_pass: int = 0  # the latest in which its reply had a row
    pauses: Sequence[int] = ()  # lengths at which its prefill stops, so that recurrent states can be kept

    @property
    def decoding(self) -> bool:
        """Whether its reply has begun."""
        return len(self.tokens) > self.num_prompt_tokens

    @property
    def prefill_end(self) -> int:
        """After preemption it reads all but its anchor again, and so goes on with the draft that it would have had."""
        return len(self.tokens) - self.decoding

    @property
    def prefilling(self) -> bool:
        return self.num_cached < self.prefill_end
