"""Pages shared between requests that begin alike, and kept for a while after them. Touches no tensor."""

import hashlib
import itertools
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foredraft.cache.pages import PagePool
from foredraft.cache.window import Window
from foredraft.core.batch import PAGE_SIZE
from foredraft.core.sequence import Request

KEPT_PROMPT_TOKENS = 8192
"""A prompt of up to so many tokens keeps all of its frames, so that a later one may part from it anywhere."""

# The cache grows by room for so many of the longest that it has seen: an agent's, and that of one which it starts.
_KEPT_CONVERSATIONS = 2


class _Frame(NamedTuple):
    window: Window
    page: int


_Entry = int | bytes | _Frame
"""What no running request uses: a page, the key of a snapshot of states, or a page's frame."""


@dataclass(frozen=True, kw_only=True)
class PrefixRules:
    capacity_bytes: int = 0  # for what no running request uses; 0 turns sharing off
    growth_bytes: int = 0  # the most that long conversations may add to that
    page_bytes: int = 0  # in the layers that do not slide
    state_bytes: int = 0  # of a snapshot of recurrent states, if the target or the drafter has any


@dataclass(frozen=True)
class Hit:
    pages: Sequence[int] = ()
    states: object = None
    num_known_pages: int = 0  # which is more than `pages` where a state is missing


def extend_keys(request: Request) -> None:
    """A page's key covers everything before it, and the token after it, which EAGLE-3's and MTP's last entry reads.

    A request that does not speculate leaves the drafter's half of its pages empty, so its keys are others.
    The salt is hashed first, so that no choice of it can spell what another salt's page hashes.
    """
    keys = request.page_keys
    while (end := (len(keys) + 1) * PAGE_SIZE + 1) <= len(request.tokens):
        start = len(keys) * PAGE_SIZE
        before = keys[-1] if keys else hashlib.sha256(request.cache_salt).digest() + bytes([request.speculate])
        digest = hashlib.sha256(before)
        digest.update(array("q", request.tokens[start:end]))
        for image in request.timeline.images:
            if start <= image.start < end:
                digest.update(image.digest)
        keys.append(digest.digest())


class PrefixCache:
    """Pages are shared by all layers. Sliding layers hold only some of them, which each model's `Window` tracks."""

    def __init__(
        self,
        num_pages: int,
        rules: PrefixRules,
        on_free: Callable[[Sequence[int]], None],
        windows: Sequence[Window] = (),
    ) -> None:
        self.pool = PagePool(num_pages)
        self.rules = rules
        self.windows = windows
        self._on_free = on_free
        self._users = Counter[int]()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._states: dict[bytes, object] = {}  # by the key of the page that they follow
        self._idle = OrderedDict[_Entry, None]()  # the next to go first
        self._longest_bytes = 0  # that one request has left behind

    @property
    def num_used(self) -> int:
        """Pages that running requests hold."""
        return len(self._users)

    @property
    def num_idle(self) -> int:
        return self.pool.num_used - self.num_used

    @property
    def num_available(self) -> int:
        return self.pool.num_pages - self.num_used

    @property
    def idle_bytes(self) -> int:
        frame_bytes = sum(len(window.idle) * window.frame_bytes for window in self.windows)
        return self.num_idle * self.rules.page_bytes + len(self._states) * self.rules.state_bytes + frame_bytes

    def look_up(self, request: Request) -> Hit:
        """The longest beginning at which every state can be restored. At least one row is left to prefill."""
        if not self.rules.capacity_bytes or not request.reuses_prefix:
            return Hit()
        extend_keys(request)
        pages: list[int] = []
        for key in request.page_keys[: (request.prefill_end - 1) // PAGE_SIZE]:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        gaps = [
            (window, list(itertools.accumulate((page not in window for page in pages), initial=0)))
            for window in self._windows_of(request)
        ]
        for count in range(len(pages), 0, -1):
            states = self._states.get(request.page_keys[count - 1])
            has_windows = all(missing[window.before(count).start] == missing[count] for window, missing in gaps)
            if (states is not None or not self.rules.state_bytes) and has_windows:
                return Hit(pages[:count], states, len(pages))
        return Hit(num_known_pages=len(pages))

    def num_unused(self, pages: Sequence[int]) -> int:
        return sum(page not in self._users for page in pages)

    def num_unshared(self, pages: Iterable[int]) -> int:
        return sum(self._users[page] == 1 for page in pages)

    def has_frames(self, request: Request, num_pages: int, leaving: Collection[Request] = ()) -> bool:
        """Whether the sliding layers can serve the request with so many pages, once the others have left."""
        return all(window.fits(request, num_pages, leaving) for window in self.windows)

    def share(self, request: Request, hit: Hit) -> None:
        """Start the request behind the hit."""
        request.pages = list(hit.pages)
        request.num_cached = len(hit.pages) * PAGE_SIZE
        request.num_published = len(hit.pages)
        request.num_known_pages = hit.num_known_pages
        self._users.update(hit.pages)
        for page in hit.pages:
            self._idle.pop(page, None)
        for window in self._windows_of(request):
            places = window.before(len(hit.pages))
            window.hold(request, places)
            window.kept.update(hit.pages[places.start :])
            for page in hit.pages[places.start :]:
                self._idle.pop(_Frame(window, page), None)

    def take(self) -> int:
        if self.pool.num_used == self.pool.num_pages:
            self._evict([next(entry for entry in self._idle if isinstance(entry, int))])
        page = self.pool.take()
        self._users[page] = 1
        return page

    def begin_pass(self, num_rows: Mapping[Request, int]) -> None:
        """Slide every running request's windows, and leave frames free for the rows of those in the pass."""
        for window in self.windows:
            for request in list(window.held):
                self._slide(window, request, window.wanted(request, num_rows.get(request, 0)))
            excess = max(0, len(window) - window.num_frames)
            self._evict([_Frame(window, page) for page in itertools.islice(window.idle, excess)])
        if self.windows:
            self._trim()

    def publish(self, request: Request) -> None:
        """Offer the pages that are complete: the row after them is committed too, so no drafter lags in them."""
        if not self.rules.capacity_bytes:
            return
        extend_keys(request)
        for index in range(request.num_published, (request.num_cached - 1) // PAGE_SIZE):
            key = request.page_keys[index]
            page = request.pages[index]
            if key in self._pages:
                self._supersede(self._pages[key], page, self._windows_of(request))
            if self._pages.setdefault(key, page) == page:
                self._keys[page] = key
            request.num_published += 1

    def keep_states(self, request: Request, states: object) -> None:
        """They must cover exactly the request's cached tokens, which fill whole pages."""
        key = request.page_keys[request.num_cached // PAGE_SIZE - 1]
        self._states[key] = states
        self._idle[key] = None
        self._trim()

    def release(self, request: Request) -> None:
        """Of a sequence, the frames that few prompts would need go first, then its states, and then its last pages.

        Those are of no use without the pages before them.
        """
        published = [self._pages.get(key) for key in request.page_keys[: request.num_published]]
        needed: list[_Entry] = [key for key in request.page_keys if key in self._states]
        ends = {window: window.wanted(request, 0) for window in self._windows_of(request)}
        for window, held in ends.items():
            self._slide(window, request, held)
            self._let_go(window, request, range(0), held)
            del window.held[request]
        unpublished = []
        for page in request.pages:
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    unpublished.append(page)
        spare: list[_Entry] = []
        resumptions = {window: {*held, *_partings(window, request)} for window, held in ends.items()}
        for place, known in reversed(list(enumerate(published))):
            if known is not None:
                for window, places in resumptions.items():
                    (needed if place in places else spare).append(_Frame(window, known))
                needed.append(known)
        self._longest_bytes = max(self._longest_bytes, sum(map(self._bytes, needed)))
        self._refresh([*spare, *needed])
        self._evict(unpublished)
        self._trim()

    def clear(self) -> None:
        """Forget all that no running request uses."""
        self._evict(list(dict.fromkeys(part for entry in self._idle for part in self._with_frames(entry))))

    def _windows_of(self, request: Request) -> list[Window]:
        return [window for window in self.windows if window.serves(request)]

    def _slide(self, window: Window, request: Request, wanted: range) -> None:
        held = window.held[request]
        if wanted != held:
            passed = range(held.start, wanted.start)
            self._let_go(window, request, wanted, self._worth_keeping(window, request, passed))

    def _worth_keeping(self, window: Window, request: Request, places: range) -> list[int]:
        """A long prompt leaves only windows in the target's sliding layers. A drafter's frames are far smaller."""
        num_prompt_pages = request.num_prompt_tokens // PAGE_SIZE
        num_first = min(num_prompt_pages, KEPT_PROMPT_TOKENS // PAGE_SIZE)
        if num_prompt_pages > num_first and not window.is_drafters:
            num_first = 0
        partings = _partings(window, request)
        return [place for place in places if place < num_first or place in partings]

    def _let_go(self, window: Window, request: Request, staying: range, kept: Iterable[int]) -> None:
        """Hold only the places in `staying`, and leave the frames of those in `kept` for later prompts."""
        window.kept.update(page for place in kept if (page := request.pages[place]) in self._keys)
        unheld = window.hold(request, staying)
        for page in unheld:
            if page in window.kept:
                window.idle[page] = None
                self._idle[_Frame(window, page)] = None
        if dropped := [page for page in unheld if page not in window.kept]:
            window.on_free(dropped)

    def _supersede(self, twin: int, page: int, windows: Sequence[Window]) -> None:
        """Withdraw an equal page that could not be used, if the new one will last longer or has frames that it lost."""
        if twin not in self._idle and all(twin in window for window in windows):
            return
        for window in windows:
            if twin in window.kept:
                window.kept.add(page)
        if twin in self._idle:
            self._evict([twin])
        else:
            del self._pages[self._keys.pop(twin)]

    def _refresh(self, entries: Iterable[_Entry]) -> None:
        for entry in entries:
            if entry in self._idle:
                self._idle.move_to_end(entry)
                if isinstance(entry, _Frame):
                    entry.window.idle.move_to_end(entry.page)

    def _trim(self) -> None:
        growth = min(_KEPT_CONVERSATIONS * self._longest_bytes, self.rules.growth_bytes)
        excess = self.idle_bytes - self.rules.capacity_bytes - growth
        leaving: dict[_Entry, None] = {}
        for entry in self._idle:
            if excess <= 0:
                break
            for part in self._with_frames(entry):
                if part not in leaving:
                    leaving[part] = None
                    excess -= self._bytes(part)
        self._evict(list(leaving))

    def _with_frames(self, entry: _Entry) -> list[_Entry]:
        """A page takes its frames with it."""
        if not isinstance(entry, int):
            return [entry]
        return [*(_Frame(window, entry) for window in self.windows if entry in window.idle), entry]

    def _bytes(self, entry: _Entry) -> int:
        if isinstance(entry, _Frame):
            return entry.window.frame_bytes
        return self.rules.page_bytes if isinstance(entry, int) else self.rules.state_bytes

    def _evict(self, entries: Sequence[_Entry]) -> None:
        pages: list[int] = []
        frames = defaultdict[Window, list[int]](list)
        for entry in (part for each in entries for part in self._with_frames(each)):
            self._idle.pop(entry, None)
            if isinstance(entry, bytes):
                del self._states[entry]
            elif isinstance(entry, _Frame):
                del entry.window.idle[entry.page]
                entry.window.kept.remove(entry.page)
                frames[entry.window].append(entry.page)
            else:
                pages.append(entry)
                if entry in self._keys:
                    del self._pages[self._keys.pop(entry)]
        for window, unframed in frames.items():
            window.on_free(unframed)
        if pages:
            self.pool.give_back(pages)
            self._on_free(pages)


def _partings(window: Window, request: Request) -> set[int]:
    """The places of the windows where this prompt left an earlier one, and where a repeat or a next turn leaves it.

    A template may write the prompt's last few tokens otherwise in the next turn, which can move that a page back.
    """
    end = (request.num_prompt_tokens - 1) // PAGE_SIZE
    return {place for count in (request.num_known_pages, end - 1, end) for place in window.before(count)}
