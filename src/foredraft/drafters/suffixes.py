"""Where the newest tokens of a request have stood before."""

from collections.abc import Sequence


class Suffixes:
    """An index of one text, which may only grow."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._followers: dict[int, int] = {}  # by hash, which is smaller than the tokens; a clash is one bad guess
        self._num_indexed = 0

    def update(self, tokens: Sequence[int]) -> None:
        longest = max(self._lengths)
        for index in range(self._num_indexed, len(tokens)):
            ending = tuple(tokens[max(0, index - longest) : index])
            self._followers.update({hash(ending[-length:]): index for length in self._lengths if length <= index})
        self._num_indexed = len(tokens)

    def places(self, ending: tuple[int, ...]) -> list[int]:
        """For each length in turn, the index that follows the latest place of that much of the ending, if any."""
        found = (self._followers.get(hash(ending[-length:])) for length in self._lengths)
        return [place for place in found if place is not None]
