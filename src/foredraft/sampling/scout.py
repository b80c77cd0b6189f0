"""A look ahead in a reply's grammar, for the sake of its drafts."""

from collections.abc import Collection

from llguidance import LLMatcher


class Scout:
    """It has a matcher of its own, so that no guess can use up the limits of the one that guides the reply."""

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int]) -> None:
        self._matcher = matcher.deep_copy()
        self._end_tokens = end_tokens

    @property
    def is_lost(self) -> bool:
        return self._matcher.is_error()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def enter(self, token: int) -> bool:
        """Goes past a token, if the grammar takes it. An end token needs no row."""
        return token not in self._end_tokens and self._matcher.try_consume_tokens([token]) == 1

    def back(self) -> None:
        self._matcher.rollback(1)
