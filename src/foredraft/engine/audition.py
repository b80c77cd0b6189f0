"""What a drafter's config leaves open is measured at load, on a few built-in prompts."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from foredraft.checkpoints.remembered import remembered
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.checkpoints.weights import Weights
from foredraft.drafters.layout import Layout, resolve_layout
from foredraft.drafters.selection import FeatureCheckpoint, Selected
from foredraft.engine.health import POOR_ACCEPT_LENGTH
from foredraft.engine.limits import Limits
from foredraft.engine.probe import Probe, built_in, built_in_tokens
from foredraft.engine.replay import Acceptance, compare
from foredraft.target.decoder import Target

_PROMPTS, _REPLY_TOKENS = 4, 48
_PROMPTS_FOR_A_CLOSE_CALL = 12  # a wrong layer costs only a few percent, and a narrow drafter gains as little
_DRAFT_TOKENS = 3
_CHECK_VERSION = 1  # of remembered verdicts: raise it when the measurement changes
_PIECES, _PIECE_BYTES = 512, 64  # of each file of weights


class Audition:
    """The target answers only if a question needs it, and then once."""

    def __init__(
        self, target: Target, tokenizer: Tokenizer, limits: Callable[[], Limits], selected: Selected, precision: str
    ) -> None:
        assert selected.features is not None
        self._target = target
        self._tokenizer = tokenizer
        self._limits = limits
        self._drafter = drafter = selected.features
        self._precision = precision
        self._may_be_narrow = selected.may_be_narrow
        self._is_in_doubt = selected.is_in_doubt(target.spec.name)
        is_close_call = drafter.spec.other_taps or (self._is_in_doubt and self._may_be_narrow)
        self._num_prompts = _PROMPTS_FOR_A_CLOSE_CALL if is_close_call else _PROMPTS

    def layout(self, option: str) -> Layout:
        def score(layout: str) -> float:
            return self._measure(self._drafter, layout).tokens_per_anchor

        return resolve_layout(option, self._drafter.config.keys, self._target.spec.outline.interleaved, score)

    def with_settled_taps(self, layout: str) -> FeatureCheckpoint:
        """The likelier reading of the config stays unless the other is clearly better, so noise decides nothing."""
        if not (other_taps := self._drafter.spec.other_taps):
            return self._drafter
        likelier, other = (
            self._drafter.with_taps(taps, self._target.spec) for taps in (self._drafter.spec.taps, other_taps)
        )
        _, is_better = compare(self._measure(other, layout), self._measure(likelier, layout))
        return other if is_better else likelier

    def fits(self, drafter: FeatureCheckpoint, layout: str) -> bool:
        """A fine-tune and an unrelated model have the same shape, and only the drafter's guesses tell them apart.

        The answer is remembered, so that a fine-tune or a copy waits for it once.
        """
        if not self._is_in_doubt:
            return True

        def ask() -> bool:
            loaded = drafter.load(self._target, self._precision, layout)
            measured = self._probe.measure(loaded, _DRAFT_TOKENS)
            if measured.accept_length >= POOR_ACCEPT_LENGTH:
                return True
            return self._may_be_narrow and self._probe.reads_features(loaded, _DRAFT_TOKENS, measured)

        question = [
            ["fit", _CHECK_VERSION, self._may_be_narrow, built_in_tokens(self._tokenizer, self._num_prompts)],
            [sampled_digest(self._target.files), str(self._target.format)],
            [rotary([1]).tolist() for rotary in self._target.spec.rotaries],
            [sampled_digest(Weights(drafter.checkpoint).files), self._precision, layout, drafter.config.fields],
        ]
        return bool(remembered(question, ask))

    def _measure(self, drafter: FeatureCheckpoint, layout: str) -> Acceptance:
        return self._probe.measure(drafter.load(self._target, self._precision, layout), _DRAFT_TOKENS)

    @cached_property
    def _probe(self) -> Probe:
        spec = self._drafter.spec
        taps, questions = [*spec.taps, *(spec.other_taps or ())], built_in(self._num_prompts)
        return Probe(self._target, self._tokenizer, self._limits(), taps, questions, _REPLY_TOKENS)


def sampled_digest(files: Sequence[Path]) -> str:
    """Pieces of the content tell models apart: reading all is slow, and names and times survive a replacement."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for number in range(_PIECES):
                file.seek(size * number // _PIECES)
                digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()
