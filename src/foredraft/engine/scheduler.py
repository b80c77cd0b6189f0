"""Decides which requests run in a pass, with how many rows. Touches no tensor."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from foredraft.batch import PAGE_SIZE, pages_for
from foredraft.cache.prefix import PrefixCache
from foredraft.sequence import Request


@dataclass(frozen=True, slots=True)
class Work:
    """A request's share of a pass: some of its unread tokens, then room for a draft."""

    request: Request
    num_tokens: int
    max_draft_tokens: int

    @property
    def num_rows(self) -> int:
        return self.num_tokens + self.max_draft_tokens

    @property
    def max_depth(self) -> int:
        return min(self.max_draft_tokens, _room(self.request))


class Scheduler:
    """First come, first served, with decoding before prefill.

    A request is admitted with pages for the tokens that it has. When a reply outgrows the cache, the youngest request
    is preempted: it gives up its pages, and later reads its prompt and reply again.
    A fixed chain is never cut to fit a pass, so its accept length is the same in any batch. A planner's trees share
    the rows that are left: each may take them all, and the planner keeps their sum within the pass.
    """

    def __init__(
        self,
        pages: PrefixCache,
        max_num_seqs: int,
        max_rows: int,
        on_admit: Callable[[Request, object], None],
        on_evict: Callable[[Request], None],
    ) -> None:
        """`on_admit` gets the recurrent states that go with a prefix hit. `on_evict` ends what it began."""
        self.pages = pages
        self.max_num_seqs = max_num_seqs
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.num_preemptions = 0
        self._max_rows = max_rows
        self._on_admit = on_admit
        self._on_evict = on_evict

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, request: Request) -> None:
        if pages_for(request.max_length) > self.pages.pool.num_pages:
            raise ValueError("the request could outgrow the whole cache")
        if request.max_draft_tokens >= self._max_rows and not request.drafts_vary:
            raise ValueError("a pass must have room for an anchor and its draft")
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._evict(request)
        else:
            self.waiting.remove(request)

    def schedule(self) -> list[Work]:
        """The next pass. Each request in it has pages for all of its rows."""
        scheduled: list[Work] = []
        rows_left, num_preemptions = self._max_rows, self.num_preemptions
        for request in self.running:  # preemption shortens the list from its end
            if not request.prefilling and (work := _decode(request)).num_rows <= rows_left and self._make_room(work):
                scheduled.append(work)
                rows_left -= work.num_rows
        prefilling = (request for request in list(self.running) if request.prefilling)
        crowded = self.num_preemptions > num_preemptions
        while rows_left and (chosen := next(prefilling, None) or (None if crowded else self._admit())):
            end = min([chosen.prefill_end, *(pause for pause in chosen.pauses if pause > chosen.num_cached)])
            scheduled.append(Work(chosen, min(rows_left, end - chosen.num_cached), 0))
            rows_left -= scheduled[-1].num_rows
        return [self._with_spare_room(work, rows_left) if work.request.drafts_vary else work for work in scheduled]

    def _with_spare_room(self, work: Work, rows_left: int) -> Work:
        """A draft is never worth another request's pages."""
        request = work.request
        if request.prefilling or not _room(request):
            return work
        wanted = min(request.max_draft_tokens, rows_left)
        spare_pages = self.pages.num_available - len(self.running)
        for _ in range(min(pages_for(len(request.tokens) + wanted) - len(request.pages), spare_pages)):
            request.pages.append(self.pages.take())
        return Work(request, 1, min(wanted, len(request.pages) * PAGE_SIZE - len(request.tokens)))

    def _make_room(self, work: Work) -> bool:
        request = work.request
        while len(request.pages) < pages_for(request.num_cached + work.num_rows):
            if self.pages.num_available:
                request.pages.append(self.pages.take())
                continue
            self.waiting.appendleft(youngest := self.running[-1])
            self._evict(youngest)
            self.num_preemptions += 1
            if youngest is request:
                return False
        return True

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) >= self.max_num_seqs:
            return None
        request = self.waiting[0]
        hit = self.pages.look_up(request)
        num_new = pages_for(request.prefill_end + request.decoding * _decode(request).num_rows) - len(hit.pages)
        if num_new + self.pages.num_unused(hit.pages) > self.pages.num_available:
            return None
        if self._is_being_read(request, hit.num_known_pages):
            return None
        self.pages.share(hit.pages)
        request.pages = [*hit.pages, *(self.pages.take() for _ in range(num_new))]
        request.num_cached, request.num_published = len(hit.pages) * PAGE_SIZE, len(hit.pages)
        if request.page_keys and 0 < self.pages.rules.state_bytes <= self.pages.rules.capacity_bytes:
            # Where this prompt leaves an earlier one, and where a repeat or a next turn will leave this one.
            request.pauses = [PAGE_SIZE * count for count in (hit.num_known_pages, len(request.page_keys))]
        self.running.append(self.waiting.popleft())
        self._on_admit(request, hit.states)
        return request

    def _is_being_read(self, request: Request, page: int) -> bool:
        """Whether a prefill under way is about to publish the next page that the request needs."""
        wanted = request.page_keys[page : page + 1] if request.reuses_prefix else []
        return bool(wanted) and any(
            other.prefilling and other.num_published <= page and other.page_keys[page : page + 1] == wanted
            for other in self.running
        )

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self._on_evict(request)
        self.pages.release(request)
        request.pages, request.num_cached = [], 0


def _room(request: Request) -> int:
    return request.max_length - len(request.tokens) - 1  # the pass adds a token of its own after the draft


def _decode(request: Request) -> Work:
    return Work(request, 1, 0 if request.drafts_vary else min(request.max_draft_tokens, _room(request)))
