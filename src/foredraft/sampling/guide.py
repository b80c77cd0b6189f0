"""Which tokens a reply may go on with: its thinking ends within a budget, and what follows obeys a grammar.

Verification visits a draft's rows in order and stops at the first miss. So a guide sees exactly the reply's tokens,
one by one, as in plain decoding, and nothing is ever rolled back.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from foredraft.errors import OptionError
from foredraft.markers import THINK_CLOSE, THINK_OPEN, Thinking

Allowed = NDArray[np.bool_]

_OPEN, _CLOSE = THINK_OPEN.encode(), THINK_CLOSE.encode()


class Lexicon:
    """A vocabulary as guides need it. Making one takes about a second."""

    def __init__(self, tokenizer: LLTokenizer, opening: Sequence[int], closing: Sequence[int]) -> None:
        """`opening` and `closing` spell the markers of thinking."""
        self.tokenizer = tokenizer
        self.opening = opening
        self.closing = closing

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [self.tokenizer.decode_bytes([token]) for token in range(self.tokenizer.vocab_size)]

    @cached_property
    def overshooting(self) -> dict[bytes, list[int]]:
        """For each beginning of the closing marker, the tokens that would finish it and go on, unseen by a grammar."""
        return {
            _CLOSE[:size]: [id for id, text in enumerate(self.token_bytes) if _CLOSE in _CLOSE[:size] + text[:-1]]
            for size in range(len(_CLOSE))
        }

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


class Guide:
    def __init__(self, lexicon: Lexicon, thinking: Thinking, budget: int | None, grammar: LLMatcher | None) -> None:
        self.num_thinking_tokens = 0  # with the markers that the reply wrote
        self._lexicon = lexicon
        self._thinking = thinking
        self._budget = budget
        self._matcher = grammar.deep_copy() if grammar else None
        self._tail = b""  # of the reply, until its thinking is over
        self._num_thoughts = 0  # tokens after the opening marker

    @property
    def error(self) -> str | None:
        """A grammar can outgrow the matcher's limits in the middle of a reply. Only end tokens are allowed then."""
        return _reason(self._matcher) if self._matcher and self._matcher.is_error() else None

    @property
    def constrains(self) -> bool:
        """Otherwise it only counts the thinking."""
        return self._matcher is not None or self._budget is not None

    def allowed(self) -> Allowed | None:
        lexicon = self._lexicon
        if self._thinking is Thinking.OPEN:
            if self._budget is not None and self._num_thoughts >= self._budget:
                return lexicon.only([lexicon.closing[self._num_thoughts - self._budget]])
            if self._matcher is None:
                return None
            ahead = [id for start, ids in lexicon.overshooting.items() if self._tail.endswith(start) for id in ids]
            return ~lexicon.only([*lexicon.tokenizer.eos_tokens, *ahead])
        if self._matcher is None:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=lexicon.tokenizer.vocab_size, bitorder="little").view(np.bool_)
        if self._thinking is Thinking.POSSIBLE and len(lexicon.opening) == 1:
            allowed[lexicon.opening[0]] = True
        return allowed if allowed.any() else lexicon.only(lexicon.tokenizer.eos_tokens)

    def advance(self, token: int) -> None:
        if self._thinking is Thinking.OPEN:
            self._num_thoughts += 1
            self.num_thinking_tokens += 1
            self._tail = self._tail[-len(_CLOSE) :] + self._lexicon.token_bytes[token]
            if _CLOSE in self._tail:
                self._thinking = Thinking.OVER
            return
        if self._thinking is Thinking.POSSIBLE:
            self._tail = (self._tail + self._lexicon.token_bytes[token]).lstrip()
            if self._tail.startswith(_OPEN):
                self._thinking, self.num_thinking_tokens = Thinking.OPEN, len(self._lexicon.opening)
                return
            if self._matcher or not _OPEN.startswith(self._tail):
                self._thinking = Thinking.OVER
        if self._matcher and token not in self._lexicon.tokenizer.eos_tokens:
            self._matcher.consume_token(token)


def _reason(matcher: LLMatcher) -> str:
    """Without the place in our own grammar's text, and the dump of it."""
    cause = re.split(r"\n\s*\d+ \||\n<state>", matcher.get_error())[0]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(cause.split()))
