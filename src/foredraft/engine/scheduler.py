"""Decides which requests run in a pass, with how many rows. Touches no tensor."""

from collections import deque
from dataclasses import dataclass

from foredraft.batch import pages_for
from foredraft.cache.pages import PagePool
from foredraft.request import Request


@dataclass(frozen=True, slots=True)
class Work:
    """A request's share of a pass: some of its unread tokens, then room for a draft."""

    request: Request
    num_tokens: int
    max_draft_tokens: int

    @property
    def num_rows(self) -> int:
        return self.num_tokens + self.max_draft_tokens


class Scheduler:
    """First come, first served, with decoding before prefill.

    A request is admitted only when every page that it could need is unclaimed, so none is ever preempted.
    A draft is never cut to fit a pass: a request's drafts, and so its accept length, are the same in any batch.
    """

    def __init__(self, num_pages: int, max_num_seqs: int, max_rows: int, draft_tokens: int) -> None:
        if draft_tokens >= max_rows:
            raise ValueError("a pass must have room for an anchor and its draft")
        self.pool = PagePool(num_pages)
        self.max_num_seqs = max_num_seqs
        self._max_rows = max_rows
        self._draft_tokens = draft_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, request: Request) -> None:
        if pages_for(request.max_length) > self.pool.num_pages:
            raise ValueError("the request could outgrow the whole cache")
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self._running:
            self._running.remove(request)
        else:
            self._waiting.remove(request)
        self.pool.give_back(request.pages)
        request.pages = []

    def schedule(self) -> list[Work]:
        """The next pass. Each request in it has pages for all of its rows."""
        scheduled: list[Work] = []
        rows_left = self._max_rows
        for request in self._running:
            if request.decoding and (work := self._decode(request)).num_rows <= rows_left:
                scheduled.append(work)
                rows_left -= work.num_rows
        prefilling = (request for request in list(self._running) if not request.decoding)
        while rows_left and (chosen := next(prefilling, None) or self._admit()):
            scheduled.append(Work(chosen, min(rows_left, len(chosen.tokens) - chosen.num_cached), 0))
            rows_left -= scheduled[-1].num_rows
        for work in scheduled:
            request = work.request
            while len(request.pages) < pages_for(request.num_cached + work.num_rows):
                request.pages.append(self.pool.take())
        return scheduled

    def _decode(self, request: Request) -> Work:
        room = request.max_length - len(request.tokens) - 1  # the pass adds a token of its own after the draft
        return Work(request, 1, min(self._draft_tokens, room) if request.speculate else 0)

    def _admit(self) -> Request | None:
        if not self._waiting or len(self._running) >= self.max_num_seqs:
            return None
        if sum(pages_for(request.max_length) for request in (*self._running, self._waiting[0])) > self.pool.num_pages:
            return None
        self._running.append(self._waiting.popleft())
        return self._running[-1]
