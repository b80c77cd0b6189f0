"""Which requests hold a seat and pages, and which must give them up. Touches no tensor."""

from collections.abc import Callable, Iterable

from foredraft.cache.prefix import Hit, PrefixCache
from foredraft.core.batch import PAGE_SIZE, pages_for
from foredraft.core.sequence import Queue, Request
from foredraft.engine.backlog import Backlog, Line
from foredraft.engine.seating import Seating

_MOST_MISFITS = 8  # prompts that find no pages in one pass, after which the longer ones are not tried
_REWRITTEN_TOKENS = 16  # at a prompt's end, which its template may write otherwise in the next turn
_WAYPOINT_TOKENS = 4096


class Admission:
    """A request is admitted with pages for the tokens that it has.

    It is preempted when the replies outgrow the cache, or when a much smaller share needs its place: it gives up its
    pages, and later reads its prompt and reply again.
    """

    def __init__(
        self,
        pages: PrefixCache,
        num_seats: int,
        on_admit: Callable[[Request, object], None],
        on_evict: Callable[[Request], None],
    ) -> None:
        self.pages = pages
        self.num_seats = num_seats
        self.backlog = Backlog()
        self.seating = Seating()
        self.running: list[Request] = []
        self.num_preemptions = 0
        self._on_admit = on_admit
        self._on_evict = on_evict
        self._misfits_left = 0  # in this pass; with none, nobody is admitted
        self._rivals: dict[Queue, Line] = {}  # in this pass, as a queue may have a thousand lines

    @property
    def full(self) -> bool:
        return len(self.running) >= self.num_seats

    def may_seat(self, queue: Queue) -> bool:
        return not self.full or self.seating.has_claims(queue)

    def add(self, request: Request) -> None:
        if request.share not in self.backlog:
            self.backlog.line(request.share).num_known_tokens = PAGE_SIZE * len(self.pages.look_up(request).pages)
        self.backlog.add(request)

    def remove(self, request: Request) -> None:
        if request not in self.running:
            self.backlog.remove(request, seated=False)
            return
        if self.backlog.is_reading(request):
            self.backlog.remove(request, seated=True)
        self._evict(request)

    def begin_pass(self, num_rows: Callable[[Request], int]) -> None:
        """Give each reply pages for its next rows. If that preempts anyone, the pass admits nobody."""
        num_preemptions = self.num_preemptions
        for request in list(self.running):
            if not request.prefilling:  # one that was just preempted is prefilling again
                self._make_room(request, request.num_cached + num_rows(request))
        self._misfits_left = 0 if self.num_preemptions > num_preemptions else _MOST_MISFITS
        self._rivals.clear()

    def admit(self, line: Line, num_rows: int) -> Request | None:
        """The line's next request; or the one whose prefill it waits for; or none, if it finds no place.

        It gets pages for `num_rows` rows.
        """
        request = line.waiting[0]
        if not self._misfits_left or (self.full and not any(self.seating.yielding_to(line.share, self.running))):
            return None
        if rival := self._rival_of(line):
            self.backlog.defer(line, rival)
            return None
        hit = self.pages.look_up(request)
        if reader := self._reader_of(request, hit.num_known_pages):
            return reader
        num_new = pages_for(num_rows) - len(hit.pages)
        if (leaving := self._in_the_way(request, hit, num_new)) is None:
            # Smaller requests may take the pages that the lead waits for, but not for ever.
            overdue = line is self.backlog.lead and self.backlog.num_overtakes >= self.num_seats
            self._misfits_left = 0 if overdue else self._misfits_left - 1
            return None
        self.pages.share(request, hit)
        for other in leaving:
            self.preempt(other)
        request.pages += [self.pages.take() for _ in range(num_new)]
        if request.page_keys and 0 < self.pages.rules.state_bytes <= self.pages.rules.capacity_bytes:
            request.pauses = _pauses(request, hit)
        self.backlog.seat(line)
        self.running.append(request)
        self.seating.add(request)
        self._on_admit(request, hit.states)
        return request

    def _rival_of(self, line: Line) -> Line | None:
        """One that would take a free seat straight back from it, so that its prompt would be read for nothing.

        Another queue is no rival to one that has claims of its own, as a richer one would give way in its place.
        """
        num_free = self.num_seats - len(self.running)
        share = line.share
        if not 0 < num_free <= len(self.running):
            return None

        def poorer(lines: Iterable[Line]) -> Line | None:
            return next((each for each in lines if self.seating.lead(share, each.share) >= num_free), None)

        if share.queue in self._rivals:
            return self._rivals[share.queue]
        if (rival := poorer(self.backlog.heads())) and not self.seating.has_claims(share.queue):
            return self._rivals.setdefault(share.queue, rival)
        return poorer(self.backlog.waiting_lines(share.queue)) if share in self.seating else None

    def _in_the_way(self, request: Request, hit: Hit, num_new_pages: int) -> list[Request] | None:
        """Those that must leave so that it has a seat and its pages. None if it has no claim to so much."""
        num_seats = len(self.running) + 1 - self.num_seats
        num_pages = num_new_pages + self.pages.num_unused(hit.pages) - self.pages.num_available
        num_own_pages = len(hit.pages) + num_new_pages
        leaving: list[Request] = []
        yielding = self.seating.yielding_to(request.share, self.running)
        while len(leaving) < num_seats or num_pages > 0 or not self.pages.has_frames(request, num_own_pages, leaving):
            if (other := next(yielding, None)) is None:
                return None
            leaving.append(other)
            num_pages -= self.pages.num_unshared(set(other.pages).difference(hit.pages))
        return leaving

    def _reader_of(self, request: Request, page: int) -> Request | None:
        """The prefill under way that is about to publish the next page that the request needs."""
        wanted = request.page_keys[page : page + 1] if request.reuses_prefix else []
        readers = (other for other in self.running if other.prefilling and other.num_published <= page)
        return (
            next((other for other in readers if other.page_keys[page : page + 1] == wanted), None) if wanted else None
        )

    def preempt(self, request: Request) -> None:
        self.backlog.unseat(request)
        self._evict(request)
        self.num_preemptions += 1

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.seating.remove(request)
        self._on_evict(request)
        self.pages.release(request)
        request.pages = []
        request.num_cached = 0

    def _make_room(self, request: Request, length: int) -> None:
        while len(request.pages) < pages_for(length):
            if self.pages.num_available and self.pages.has_frames(request, len(request.pages) + 1):
                request.pages.append(self.pages.take())
                continue
            leaving = self.seating.first_to_leave(self.running)
            self.preempt(leaving)
            if leaving is request:
                return


def _pauses(request: Request, hit: Hit) -> list[int]:
    """Where this prompt leaves an earlier one, and where a repeat or a next turn will leave this one.

    A long prompt has waypoints too, for a client that gives up and asks again, or that shortens its history.
    """
    num_lasting_pages = max(0, len(request.tokens) - 1 - _REWRITTEN_TOKENS) // PAGE_SIZE
    counts = {hit.num_known_pages, num_lasting_pages, len(request.page_keys)}
    waypoints = range(_WAYPOINT_TOKENS, num_lasting_pages * PAGE_SIZE, _WAYPOINT_TOKENS)
    return sorted({*waypoints, *(PAGE_SIZE * count for count in counts)})
