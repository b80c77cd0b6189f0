"""Where the newest tokens of a request have stood before."""

from collections.abc import Sequence


class Suffixes:
    """An index of one text, which may only grow."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._followers: dict[tuple[int, ...], int] = {}
        self._num_indexed = 0

    def update(self, tokens: Sequence[int]) -> None:
        for index in range(self._num_indexed, len(tokens)):
            self._followers.update({tuple(tokens[index - n : index]): index for n in self._lengths if n <= index})
        self._num_indexed = len(tokens)

    def places(self, ending: tuple[int, ...]) -> list[int]:
        """For each length in turn, the index that follows the latest place of that much of the ending, if any."""
        found = (self._followers.get(ending[-length:]) for length in self._lengths)
        return [place for place in found if place is not None]
