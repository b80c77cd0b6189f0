"""A reply's text, built token by token and cut at the first stop string in its answer."""

import re
from collections.abc import Callable, Sequence

from foredraft.chat.formats.think_tags import THINK_TAGS
from foredraft.chat.thinking import Thinking, Thought

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # a character has no more bytes
_MAX_PENDING_TOKENS = 32
_WORD_START = re.compile(r"\S|\Z")


class _Answer:
    """Finds where the answer starts in a growing text: after the reasoning, and the whitespace that follows it."""

    def __init__(self, thinking: Thinking, thought: Thought) -> None:
        self.start = 0 if thinking is Thinking.OVER else None
        self.thinking = thinking
        self._thought = thought
        self._place = 0  # nothing before it is read again

    @property
    def may_start_at_the_top(self) -> bool:
        return self.thinking is Thinking.POSSIBLE and not self._thought.header_end

    def look(self, text: str, *, last: bool) -> None:
        while self.start is None and self._moves_on(text, last):
            pass

    def _moves_on(self, text: str, last: bool) -> bool:
        thought = self._thought
        if self.thinking is Thinking.OPEN:
            if not self._pass(thought.closing, text):
                return False
            self.thinking = Thinking.POSSIBLE if thought.header_end else Thinking.OVER
            return True
        if thought.header_end:
            if not self._pass(thought.header_end, text):
                return False
            if text.endswith(thought.opening, 0, self._place):
                self.thinking = Thinking.OPEN
            else:
                self._begin(self._place)
            return True
        self._skip_whitespace(text)
        beginning = text[self._place : self._place + len(thought.opening)]
        if self.thinking is Thinking.OVER:
            if beginning:
                self._begin(self._place)
        elif beginning == thought.opening:
            self.thinking = Thinking.OPEN
            return True
        elif last or not thought.opening.startswith(beginning):
            self._begin(0)
        return False

    def _begin(self, start: int) -> None:
        self.thinking = Thinking.OVER
        self.start = start

    def _pass(self, marker: str, text: str) -> bool:
        found = text.find(marker, self._place)
        self._place = found + len(marker) if found >= 0 else max(self._place, len(text) - len(marker))
        return found >= 0

    def _skip_whitespace(self, text: str) -> None:
        self._place = next(_WORD_START.finditer(text, self._place)).start()


class ReplyText:
    """Sees one token at a time, so that the text cannot depend on how the tokens were grouped into steps."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        thinking: Thinking = Thinking.OVER,
        thought: Thought = THINK_TAGS,
    ) -> None:
        self.text = ""
        self.stop: str | None = None  # the one that ended it
        self._may_stop = True
        self._decode = decode
        self._answer = _Answer(thinking, thought)
        # Where each may yet begin, which never moves back. One that names a marker is meant for the reasoning.
        self._stop_starts = {stop: 0 for stop in stops if any(marker in stop for marker in thought.markers)}
        self._answer_stops = [stop for stop in stops if stop not in self._stop_starts]  # until the answer starts
        # A token's text depends on the ones before it (a leading space, a split character), so a few stay in view.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        if decode(self._context).endswith(_PARTIAL_CHARACTER):
            self._context = []
        self._pending: list[int] = []
        self._num_pending_shown = 0  # characters

    def add(self, token: int, *, may_stop: bool = True) -> None:
        self._may_stop = may_stop
        self._pending.append(token)
        pending = self._pending_text()
        whole = pending.rstrip(_PARTIAL_CHARACTER)
        self._extend(whole[self._num_pending_shown :])
        self._num_pending_shown = max(self._num_pending_shown, len(whole))
        if pending and whole == pending:
            self._context = self._pending
            self._pending = []
            self._num_pending_shown = 0
        elif not self._decode([token, token]):  # twice, or a space that is stripped at the start would seem nothing
            self._pending.pop()
        elif len(self._pending) > _MAX_PENDING_TOKENS:
            # Broken characters can go on for ever, and only the last of them may still become whole.
            self._extend(pending[self._num_pending_shown : -1])
            self._context = []
            self._pending = self._pending[-_CONTEXT_TOKENS:]
            self._num_pending_shown = len(self._pending_text()[:-1])

    def flush(self) -> None:
        """End the reply, even in the middle of a character."""
        if not self.stopped:
            self._extend(self._pending_text()[self._num_pending_shown :] if self._pending else "", last=True)
        self._pending = []

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def settled_length(self) -> int:
        """How much of the text can be shown: the rest may yet turn out to begin a stop string."""
        if self._answer_stops and self._answer.may_start_at_the_top:
            return 0
        self._stop_starts = {stop: self._partial_match(stop, start) for stop, start in self._stop_starts.items()}
        return min(self._stop_starts.values(), default=len(self.text))

    def _partial_match(self, stop: str, earliest: int) -> int:
        start = self.text.find(stop[0], earliest)
        while start >= 0 and not stop.startswith(self.text[start:]):
            start = self.text.find(stop[0], start + 1)
        return start if start >= 0 else len(self.text)

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _append(self, piece: str) -> None:
        """CPython grows a string in place only if one local variable alone holds it, and no comprehension reads it."""
        text, self.text = self.text, ""
        text += piece
        self.text = text

    def _extend(self, piece: str, *, last: bool = False) -> None:
        self._append(piece)
        text = self.text
        if self._answer_stops:
            self._answer.look(text, last=last)
            if self._answer.start is not None:
                self._stop_starts |= dict.fromkeys(self._answer_stops, self._answer.start)
                self._answer_stops = []
        starts = [(text.find(stop, start), stop) for stop, start in self._stop_starts.items() if self._may_stop]
        if found := [(start, stop) for start, stop in starts if start >= 0]:
            end, self.stop = min(found)
            self.text = text[:end]
        for stop, start in self._stop_starts.items():
            self._stop_starts[stop] = max(start, len(text) - len(stop) + 1)
