"""The one place where tokens are drawn, for the target and for every drafter. It alone chooses streams."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foredraft.ops.device import to_array
from foredraft.ops.gumbel import gumbel, uniform
from foredraft.ops.protocol import Floats, Ids, Keys, Ops
from foredraft.sampling import noise, processing
from foredraft.sampling.draw import Draw
from foredraft.sampling.noise import Stream
from foredraft.sampling.processing import TEMPERATURE_RANGE

_SHORT_LIST = 32  # of a drafter's tokens, which a tree's noise and penalties may reorder


class Sampler:
    """Logits are [draws, columns]. Columns are token ids, unless `token_ids` names them, for all rows or for each."""

    def __init__(self, ops: Ops, vocab_size: int, *, coupled: bool) -> None:
        self._ops = ops
        self._all_ids = np.arange(vocab_size)
        self.vocab_size = vocab_size
        self.coupled = coupled
        # With the target's noise, a drafter guesses the target's very draw. Under the ratio rule that would be a bias.
        self._proposal_stream = Stream.TARGET if coupled else Stream.PROPOSAL

    def choose(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        """The target's tokens, as plain decoding draws them."""
        return self._race(self._processed(logits, draws, None, guided=True), draws, Stream.TARGET, None)

    def candidates(
        self, logits: Tensor, token_ids: Ids | None, *, only_best: bool = False
    ) -> tuple[Floats, Ids | None]:
        """A drafter's logits on the host, with their columns' tokens. From a GPU only each row's best few come back."""
        if self._ops.device_race is None or logits.shape[1] <= _SHORT_LIST:
            return to_array(logits), token_ids
        best, places = logits.max(1, keepdim=True) if only_best else logits.float().topk(_SHORT_LIST)
        scores, numbers = torch.stack([best, places.float()]).cpu().numpy()
        return scores, _tokens_of(numbers.astype(np.int64), token_ids)

    def propose(
        self, logits: Floats, draws: Sequence[Draw], token_ids: Ids | None = None
    ) -> tuple[list[int], Floats | None]:
        """A drafter's tokens. For the ratio rule, also the distributions that they came from: [draws, vocab_size]."""
        if not np.isfinite(logits.max(1)).all():  # the ratio rule would accept whatever came of such a row
            logits = np.nan_to_num(logits, posinf=0, neginf=0)
        processed = self._processed(logits, draws, token_ids)
        tokens = self._race(processed, draws, self._proposal_stream, token_ids)
        if self.coupled:
            return tokens, None
        spread = np.zeros((len(draws), self.vocab_size), dtype=np.float32)
        columns = np.arange(logits.shape[1]) if token_ids is None else token_ids
        spread[np.arange(len(draws))[:, None], columns] = _distributions(processed, draws)
        return tokens, spread

    def rank(
        self, logits: Floats, draws: Sequence[Draw], token_ids: Ids | None, count: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        """A drafter's best guesses at each of the target's draws, with the chance that it gives each.

        The target will take the best of its logits plus the temperature times the noise, which is known already. So
        only the logits are in doubt, as in greedy decoding.
        """
        plain = not any(draw.rules.adjusts or draw.rules.temperature for draw in draws)
        columns, chances = self._ops.best(logits, min(logits.shape[1], count if plain else _SHORT_LIST))
        rows, ids = np.arange(len(draws))[:, None], _tokens_of(columns, token_ids)
        if plain:
            return ids.tolist(), chances.tolist()
        scores = self._processed(np.nan_to_num(logits[rows, columns]), draws, ids).astype(np.float64)
        if sampled := _sampled_rows(draws):
            known_noise = gumbel(_keys([draws[row] for row in sampled], Stream.TARGET)[:, None], ids[sampled])
            temperatures = np.clip([[draws[row].rules.temperature] for row in sampled], *TEMPERATURE_RANGE)
            scores[sampled] = (scores[sampled] + known_noise) * temperatures
        odds, order = np.exp(scores - scores.max(1, keepdims=True)), (-scores).argsort(1)[:, :count]
        return ids[rows, order].tolist(), (odds[rows, order] * (chances.sum(1) / odds.sum(1))[:, None]).tolist()

    def judge(self, logits: Floats, draws: Sequence[Draw], proposals: Sequence[int], draft_probs: Floats) -> list[int]:
        """The ratio rule: keep a proposal with probability target / draft, or else draw from what the draft lacked."""
        target_probs = _distributions(self._processed(logits, draws, None, guided=True), draws)
        tokens, rows = np.array(proposals), np.arange(len(draws))
        chances = uniform(_keys(draws, Stream.ACCEPT), np.zeros(1, dtype=np.int64))
        rejected = np.flatnonzero(chances * draft_probs[rows, tokens] >= target_probs[rows, tokens])
        if len(rejected):
            residual = np.maximum(target_probs[rejected] - draft_probs[rejected], 0)
            # Where the two distributions differ only by rounding, nothing may be left.
            residual = np.where(residual.any(1, keepdims=True), residual, target_probs[rejected])
            with np.errstate(divide="ignore"):
                tokens[rejected] = self._race(
                    np.log(residual), [draws[i] for i in rejected.tolist()], Stream.REPLACEMENT, None
                )
        return list(tokens.tolist())

    def _processed(
        self, logits: Floats, draws: Sequence[Draw], token_ids: Ids | None, *, guided: bool = False
    ) -> Floats:
        processed = logits.copy()
        groups = defaultdict(list)
        for row, draw in enumerate(draws):
            if draw.rules.adjusts:
                processing.adjust(
                    processed[row], draw, token_ids if token_ids is None or token_ids.ndim == 1 else token_ids[row]
                )
            if guided and draw.rules.guide and (allowed := draw.rules.guide.allowed()) is not None:
                draw.rules.guide.steer(processed[row])
                processing.restrict(processed[row], logits[row], allowed)
            groups[draw.rules.shaping].append(row)
        for shaping, rows in groups.items():
            if shaping[0] > 0:
                processed[rows] = processing.shape(processed[rows], *shaping)
        return processed

    def _race(self, processed: Floats, draws: Sequence[Draw], stream: Stream, token_ids: Ids | None) -> list[int]:
        """The Gumbel-max draw. Noise follows the token id and not the column, so every vocabulary shares it."""
        ids = self._all_ids[: processed.shape[1]] if token_ids is None else token_ids
        columns = processed.argmax(1)
        if rows := _sampled_rows(draws):
            keys = _keys([draws[row] for row in rows], stream)
            columns[rows] = self._ops.race(processed[rows], ids[None] if ids.ndim == 1 else ids[rows], keys)
        return list((ids[columns] if ids.ndim == 1 else ids[np.arange(len(ids)), columns]).tolist())


def _tokens_of(columns: Ids, token_ids: Ids | None) -> Ids:
    if token_ids is None:
        return columns
    return token_ids[columns] if token_ids.ndim == 1 else token_ids[np.arange(len(columns))[:, None], columns]


def _sampled_rows(draws: Sequence[Draw]) -> list[int]:
    return [row for row, draw in enumerate(draws) if draw.rules.temperature > 0]


def _keys(draws: Sequence[Draw], stream: Stream) -> Keys:
    return noise.keys([draw.rules.seed for draw in draws], stream, [draw.token_index for draw in draws])


def _distributions(processed: Floats, draws: Sequence[Draw]) -> Floats:
    """A greedy row has all of its mass on its best column."""
    distributions = np.zeros_like(processed)
    distributions[np.arange(len(draws)), processed.argmax(1)] = 1
    if rows := _sampled_rows(draws):
        distributions[rows] = processing.probabilities(processed[rows])
    return distributions
