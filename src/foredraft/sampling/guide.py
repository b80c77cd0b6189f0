"""Which tokens a reply may go on with: its thinking ends within a budget, and what follows obeys a grammar.

Verification visits a draft's rows in order and stops at the first miss. So a guide sees exactly the reply's tokens,
one by one, as in plain decoding, and nothing is ever rolled back.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from foredraft.chat.formats.base import ChatFormat
from foredraft.chat.formats.fallback import markers_beside
from foredraft.chat.thinking import Thinking
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.errors import OptionError
from foredraft.sampling.scout import Scout

Allowed = NDArray[np.bool_]

_MOST_BLANK_TOKENS = 2  # between the thinking and the answer


class Lexicon:
    """A vocabulary as guides need it. Making one takes about a second."""

    def __init__(self, words: Tokenizer, vocab_size: int) -> None:
        """`vocab_size` is the model's."""
        form = words.template.format
        self.tokenizer = words.for_grammars(vocab_size)
        self.thought = form.thought
        self.opening = words.encode(form.thought.opening, templated=True)
        self.closing = words.encode(form.thought.closing, templated=True)
        added = words.added_tokens
        # Whether the first token of each is a marker, and no mere letter, so that it commits the reply to the rest.
        self.opens_with_marker = len(self.opening) == 1 or self.opening[0] == added.get(form.thought.markers[0])
        self.closes_with_marker = self.closing[0] == added.get(form.thought.markers[1])
        self.marker_tokens = {
            marker: added[marker]
            for marker in markers_beside([*form.markers, *form.hidden_markers])
            if marker in added and self.tokenizer.is_special_token(added[marker])
        }
        self._marker = re.compile(f"({'|'.join(map(re.escape, self.marker_tokens)) or '(?!)'})")

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [self.tokenizer.decode_bytes([token]) for token in range(self.tokenizer.vocab_size)]

    @cached_property
    def overshooting(self) -> dict[bytes, list[int]]:
        """For each beginning of the closing marker, the tokens that would finish it and go on, unseen by a grammar."""
        closing = self.thought.closing.encode()
        if self.thought.header_end:  # the rest of it is forced
            return {}
        cut = [(id, text.rstrip()[:-1]) for id, text in enumerate(self.token_bytes) if closing[-1:] in text]
        starts = (closing[:size] for size in range(len(closing)))
        return {start: [id for id, text in cut if closing in start + text] for start in starts}

    @cached_property
    def blank(self) -> Allowed:
        return self.only([id for id, text in enumerate(self.token_bytes) if text.isspace()])

    def spell(self, text: bytes) -> list[int]:
        """As a matcher takes it: with the format's markers as their tokens, and no other special one."""
        tokens = []
        for piece in self._marker.split(text.decode(errors="ignore")):
            marker = self.marker_tokens.get(piece)
            tokens += self.tokenizer.greedy_tokenize(piece) if marker is None else [marker]
        return tokens

    def compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # some faults show only in a mask
        if matcher.is_error():
            raise OptionError(_reason(matcher))
        return matcher

    def only(self, tokens: Sequence[int]) -> Allowed:
        allowed = np.zeros(self.tokenizer.vocab_size, dtype=np.bool_)
        allowed[list(tokens)] = True
        return allowed


class _CallsInThought:
    """Whether unclosed thinking ends on calls that fit the grammar. It only watches: the model may think on."""

    def __init__(self, lexicon: Lexicon, grammar: LLMatcher, form: ChatFormat) -> None:
        self._opening = form.call_opening.encode()
        self._ending = form.call_ending.encode()
        self._lexicon = lexicon
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._tail = b""  # without whitespace

    @property
    def whole(self) -> bool:
        return self._matcher is not None and self._tail.endswith(self._ending) and self._matcher.is_accepting()

    def advance(self, token: int) -> None:
        text = self._lexicon.token_bytes[token]
        before = self._tail[-len(self._ending + self._opening) :]
        self._tail = before + b"".join(text.split())
        if self._matcher and self._matcher.try_consume_tokens([token]):
            return
        self._matcher = None
        start = self._tail.find(self._opening, max(0, len(before) - len(self._opening) + 1))
        # Calls in a row are all reported, so one that follows a faulty call cannot make up for it.
        if start >= 0 and not self._tail[:start].endswith(self._ending):
            matcher = self._grammar.deep_copy()
            tokens = self._lexicon.spell(self._tail[start:])
            self._matcher = matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None


class Guide:
    def __init__(
        self,
        lexicon: Lexicon,
        thinking: Thinking,
        budget: int | None,
        grammar: LLMatcher | None,
        *,
        calls: ChatFormat | None = None,
    ) -> None:
        """`calls` is the format of the calls that the grammar takes, if it takes any."""
        self.num_thinking_tokens = 0  # with the markers that the reply wrote
        self._lexicon = lexicon
        self._thinking = thinking
        self._budget = budget
        self._grammar = grammar
        self._matcher = grammar.deep_copy() if grammar else None
        self._calls = _CallsInThought(lexicon, grammar, calls) if grammar and calls and calls.call_opening else None
        self._opening_text = lexicon.thought.opening.encode()
        self._closing_text = lexicon.thought.closing.encode()
        self._tail = b""  # of the reply, until its thinking is over
        self._num_thoughts = 0  # tokens after the opening marker
        self._num_marker_tokens = 0  # the reply ends on this many of the opening, or in a thought, of the closing
        self._must_open = False  # the grammar does not take the part of the opening that was written
        self._num_blanks_left = 0
        self._scout: Scout | None = None

    @property
    def error(self) -> str | None:
        """A grammar can outgrow the matcher's limits in the middle of a reply. Only end tokens are allowed then."""
        return _reason(self._matcher) if self._matcher and self._matcher.is_error() else None

    @property
    def constrains(self) -> bool:
        """Otherwise it only counts the thinking."""
        return self._matcher is not None or self._budget is not None

    def scout(self) -> Scout | None:
        """One that stands at the reply's newest token, while the grammar alone decides. Leave it where it was."""
        if self._matcher is None or self._thinking is not Thinking.OVER or self._num_blanks_left:
            return None
        if self._scout is None:
            self._scout = Scout(self._matcher, self._lexicon.tokenizer.eos_tokens)
        return None if self._scout.is_lost else self._scout

    def allowed(self) -> Allowed | None:
        if self._thinking is Thinking.OPEN:
            return self._allowed_in_thought()
        lexicon = self._lexicon
        next_opening = lexicon.opening[self._num_marker_tokens :][:1] if self._thinking is Thinking.POSSIBLE else []
        # Where a thought may follow a thought, the budget holds for all. Their header's first token is every header's.
        barred = next_opening if self._num_thoughts and self._is_spent and self._num_marker_tokens == 1 else []
        if self._matcher is None:
            return ~lexicon.only(barred) if barred else None
        if self._must_open:
            return lexicon.only(next_opening)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=lexicon.tokenizer.vocab_size, bitorder="little").view(np.bool_)
        if lexicon.opens_with_marker:
            allowed[next_opening] = True
        allowed[barred] = False
        if self._num_blanks_left:
            allowed |= lexicon.blank
        return allowed if allowed.any() else lexicon.only(lexicon.tokenizer.eos_tokens)

    def _allowed_in_thought(self) -> Allowed | None:
        lexicon = self._lexicon
        if self._is_closing:
            return lexicon.only([lexicon.closing[self._num_marker_tokens]])
        if self._matcher is None:
            return None
        ahead = [id for start, ids in lexicon.overshooting.items() if self._tail.endswith(start) for id in ids]
        return ~lexicon.only(ahead if self._may_end_in_thought else [*lexicon.tokenizer.eos_tokens, *ahead])

    def steer(self, logits: NDArray[np.float32]) -> None:
        """A model that wants to end where it may not, inside its thinking, closes the thinking and does not ramble."""
        if self._thinking is not Thinking.OPEN or not self._matcher or self._is_closing or self._may_end_in_thought:
            return
        if logits.argmax() in self._lexicon.tokenizer.eos_tokens:
            self._budget = self._num_thoughts
            logits.fill(-np.inf)
            logits[self._lexicon.closing[self._num_marker_tokens]] = 0

    @property
    def _is_spent(self) -> bool:
        return self._budget is not None and self._num_thoughts >= self._budget

    @property
    def _is_closing(self) -> bool:
        """Whether the closing marker, or what is left of it, is forced."""
        is_begun = self._num_marker_tokens > 0 and self._lexicon.closes_with_marker
        return self._is_spent or (is_begun and self._matcher is not None)

    @property
    def _may_end_in_thought(self) -> bool:
        return self._calls is not None and self._calls.whole

    def advance(self, token: int) -> None:
        if self._thinking is Thinking.OPEN:
            self._think(token)
            return
        if self._num_blanks_left and self._lexicon.token_bytes[token].isspace():
            self._num_blanks_left -= 1
            return
        self._num_blanks_left = 0
        if self._thinking is Thinking.POSSIBLE:
            self._look_for_opening(token)
        if self._thinking is Thinking.OVER and self._matcher and token not in self._lexicon.tokenizer.eos_tokens:
            self._matcher.consume_token(token)
            if self._scout and not self._scout.enter(token):
                self._scout = None

    def _think(self, token: int) -> None:
        lexicon = self._lexicon
        self._num_thoughts += 1
        self.num_thinking_tokens += 1
        self._tail = self._tail[-len(self._closing_text) :] + lexicon.token_bytes[token]
        goes_on = token == lexicon.closing[self._num_marker_tokens]
        self._num_marker_tokens = self._num_marker_tokens + 1 if goes_on else int(token == lexicon.closing[0])
        if self._closing_text not in self._tail and self._num_marker_tokens < len(lexicon.closing):
            if self._calls:
                self._calls.advance(token)
        elif lexicon.thought.header_end:
            self._enter(Thinking.POSSIBLE)
        else:
            self._enter(Thinking.OVER)
            self._num_blanks_left = _MOST_BLANK_TOKENS

    def _look_for_opening(self, token: int) -> None:
        """The opening may begin as the answer does, so the matcher follows it for as long as it can."""
        lexicon = self._lexicon
        self._tail = (self._tail + lexicon.token_bytes[token]).lstrip()
        goes_on = lexicon.opens_with_marker and lexicon.opening[self._num_marker_tokens :][:1] == [token]
        if self._tail.startswith(self._opening_text):
            self.num_thinking_tokens += len(lexicon.opening)
            if self._grammar and self._num_marker_tokens:
                self._matcher = self._grammar.deep_copy()
            self._enter(Thinking.OPEN)
        elif goes_on:
            self._num_marker_tokens += 1
            if self._matcher and not self._must_open:
                self._must_open = not self._matcher.try_consume_tokens([token])
        elif self._matcher or not self._opening_text.startswith(self._tail):
            self._enter(Thinking.OVER)

    def _enter(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._tail = b""
        self._num_marker_tokens = 0
        self._must_open = False


def _reason(matcher: LLMatcher) -> str:
    """Without the place in our own grammar's text, and the dump of it."""
    cause = re.split(r"\n\s*\d+ \||\n<state>", matcher.get_error())[0]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(cause.split()))
