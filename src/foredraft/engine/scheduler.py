"""Decides which requests run in a pass, with how many rows. Touches no tensor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from foredraft.cache.prefix import PrefixCache
from foredraft.core.batch import PAGE_SIZE, pages_for
from foredraft.core.sequence import Request
from foredraft.engine.admission import Admission
from foredraft.engine.pace import Unpaced
from foredraft.engine.seating import in_turns


@dataclass(frozen=True, slots=True)
class Work:
    """A request's share of a pass: some of its unread tokens, then room for a draft."""

    request: Request
    num_tokens: int
    max_draft_tokens: int
    spare_rows: int = 0  # for all the trees of the pass together

    @property
    def num_rows(self) -> int:
        return self.num_tokens + self.max_draft_tokens

    @property
    def max_depth(self) -> int:
        return min(self.max_draft_tokens, _room(self.request))


class Scheduler:
    """One job is served in order, with decoding before prefill. Several share the seats and the time of each pass.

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
        self.pace = Unpaced()
        self._chunks: dict[Request, Work] = {}  # the latest pass's prefill
        # A bound method would make a cycle, which keeps the model in memory after `LLM.close`.
        self._admission = Admission(pages, max_num_seqs, on_admit, partial(_forget, self._chunks, on_evict))
        self.backlog = self._admission.backlog
        self.running = self._admission.running
        self._max_rows = max_rows
        self._num_passes = 0

    @property
    def max_num_seqs(self) -> int:
        return self._admission.num_seats

    @max_num_seqs.setter
    def max_num_seqs(self, count: int) -> None:
        self._admission.num_seats = count

    @property
    def num_preemptions(self) -> int:
        return self._admission.num_preemptions

    @property
    def idle(self) -> bool:
        return not self.backlog.num_waiting and not self.running

    def add(self, request: Request) -> None:
        if pages_for(request.max_length) > self.pages.pool.num_pages:
            raise ValueError("the request could outgrow the whole cache")
        if request.max_draft_tokens >= self._max_rows and not request.drafts_vary:
            raise ValueError("a pass must have room for an anchor and its draft")
        if any(image.two_way and len(image.states) > self._max_rows for image in request.timeline.images):
            raise ValueError("a pass must have room for a two-way image")
        self._admission.add(request)

    def remove(self, request: Request) -> None:
        self._admission.remove(request)

    def preempt_all(self) -> None:
        """They keep their order."""
        for request in self.running[::-1]:
            self._admission.preempt(request)

    def schedule(self, *, trees: bool = True) -> list[Work]:
        """The next pass. Each request in it has pages for all of its rows. Without `trees`, none gets room for one."""
        self._num_passes += 1
        chunks = self._chunks.copy()
        self._chunks.clear()
        for request in chunks:
            if not request.prefilling:
                self.backlog.remove(request, seated=True)
        self._admission.begin_pass(lambda request: _decode(request).num_rows)
        if self.backlog.num_lines:
            self._read_prompts()
        works = self._fill(list(self._chunks.values()), trees)
        self.pages.begin_pass({work.request: work.num_rows for work in works})
        return works

    def _decoding(self) -> list[Work]:
        return [_decode(request) for request in self.running if not request.prefilling]

    def _seconds(self, works: Sequence[Work]) -> float:
        cost = self.pace.row_seconds
        return sum(work.num_rows * cost(work.request.num_cached, prefill=work.request.prefilling) for work in works)

    def _read_prompts(self) -> None:
        """With what the replies leave of the pass, or with a part of it where they would leave nothing."""
        pace = self.pace
        lead = self.backlog.lead
        decoding = self._decoding()
        shared = self.backlog.num_lines > 1 or any(work.request.share != lead.share for work in decoding)
        most_rows = self._max_rows - sum(work.num_rows for work in decoding)
        if shared and decoding:
            most_rows = max(most_rows, min(self._max_rows // 2, self._max_rows - max(w.num_rows for w in decoding)))
        seconds = max(pace.seconds(shared=shared) - self._seconds(decoding), pace.least_seconds)
        num_rows = 0
        requests = self._prompts_in_order()

        def room(context: int) -> int:
            timely = pace.rows_within(seconds, context, most_rows, prefill=True)
            return min(most_rows - num_rows, max(timely, pace.least_rows(context) - num_rows))

        while room(0) > 0 and (request := next(requests, None)):
            end = min([request.prefill_end, *(pause for pause in request.pauses if pause > request.num_cached)])
            count = max(1, min(room(request.num_cached), end - request.num_cached))
            count = _with_whole_images(request, count)
            if num_rows and num_rows + count > most_rows:  # only the first chunk's image may take the replies' rows
                break
            work = self._chunks[request] = Work(request, count, 0)
            num_rows += work.num_rows
            seconds -= self._seconds([work])
            if request.num_cached + work.num_rows < end:
                break
        own = (work.num_rows for request, work in self._chunks.items() if request.share == lead.share)
        self.backlog.record_pass(num_rows, sum(own))

    def _fill(self, chunks: list[Work], trees: bool) -> list[Work]:
        """Add the replies' rows. Beside a smaller share, a larger one's take turns at the time that is left."""
        pace = self.pace
        seating = self._admission.seating
        works = {work.request: work for work in self._decoding()}
        rows_left = self._max_rows - sum(work.num_rows for work in chunks)
        if not chunks and seating.num_jobs == 1 and _all_fit_as_they_are(works.values(), rows_left, trees):
            for request in works:
                request.last_pass = self._num_passes
            return list(works.values())
        turns = [(0, request) for request in works]
        num_due = 1
        if seating.num_jobs > 1 or sum(work.num_rows for work in works.values()) > rows_left:
            turns = in_turns(list(works))
            num_due = seating.num_due_turns()
        shared = seating.num_jobs > 1 and (bool(chunks) or any(turn >= num_due for turn, _ in turns))
        seconds = pace.seconds(shared=shared) - self._seconds(chunks)
        context = sum(request.num_cached for request in works) // max(1, len(works))
        for turn, request in turns:
            work = works[request]
            cost = self._seconds([work])
            timely = turn < num_due or cost <= seconds or self._max_rows - rows_left < pace.least_rows(context)
            if timely and work.num_rows <= rows_left:
                request.last_pass = self._num_passes
                rows_left -= work.num_rows
                seconds -= cost
        chosen = [work for request, work in works.items() if request.last_pass == self._num_passes]
        if not trees:
            return chosen + chunks
        least_rows = 0 if shared or chunks else pace.least_rows(context)
        spare_rows = max(min(least_rows, rows_left), pace.rows_within(seconds, context, rows_left, prefill=False))
        return [self._with_room(work, spare_rows) if work.request.drafts_vary else work for work in chosen] + chunks

    def _with_room(self, work: Work, spare_rows: int) -> Work:
        """A draft is never worth another request's pages."""
        request = work.request
        if not _room(request):
            return work
        wanted = min(request.max_draft_tokens, spare_rows)
        spare_pages = self.pages.num_available - len(self.running)
        for _ in range(min(pages_for(len(request.tokens) + wanted) - len(request.pages), spare_pages)):
            if self.pages.has_frames(request, len(request.pages) + 1):
                request.pages.append(self.pages.take())
        return Work(request, 1, min(wanted, len(request.pages) * PAGE_SIZE - len(request.tokens)), spare_rows)

    def _prompts_in_order(self) -> Iterator[Request]:
        """A request is admitted only when it is asked for, so that none holds a seat long before it gets rows."""
        admission = self._admission
        reading = [request for request in self.running if request.prefilling]
        for line in self.backlog.in_order(admission.may_seat, reading):
            yield from [request for request in line.reading if request not in self._chunks]
            while line.waiting:
                request = admission.admit(line, _first_rows(line.waiting[0]))
                if request is None or request in self._chunks:
                    break
                yield request


def _forget(chunks: dict[Request, Work], on_evict: Callable[[Request], None], request: Request) -> None:
    chunks.pop(request, None)
    on_evict(request)


def _all_fit_as_they_are(works: Iterable[Work], num_rows: int, trees: bool) -> bool:
    """Then the usual step of one job has nothing to share out."""
    for work in works:
        num_rows -= work.num_rows
        if (trees and work.request.drafts_vary) or num_rows < 0:
            return False
    return True


def _room(request: Request) -> int:
    return request.max_length - len(request.tokens) - 1  # the pass adds a token of its own after the draft


def _decode(request: Request) -> Work:
    return Work(request, 1, 0 if request.drafts_vary else min(request.max_draft_tokens, _room(request)))


def _with_whole_images(request: Request, count: int) -> int:
    """A chunk that would end inside a two-way image ends before it, or after it if it has nothing else."""
    image = request.timeline.two_way_image(request.num_cached + count - 1)
    if image is None or image.end == request.num_cached + count:
        return count
    return (image.start if image.start > request.num_cached else image.end) - request.num_cached


def _first_rows(request: Request) -> int:
    """A preempted reply must also have room for its next step, or it would be read again for nothing."""
    return request.prefill_end + request.decoding * _decode(request).num_rows
