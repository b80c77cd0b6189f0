"""From raw logits to the distribution that a request asked for. Each row's result depends on that row alone."""

import numpy as np

from foredraft.sampling.draw import Draw
from foredraft.sampling.noise import Floats, Ids

_TEMPERATURE_RANGE = (1e-30, 1e30)  # beyond it, float32 would divide by zero or infinity
_SAFE_LOGIT = 1e30


def adjust(logits: Floats, draw: Draw, token_ids: Ids | None) -> None:
    """Apply to one row, in place: the bias, the penalties, and `min_tokens`. `token_ids` names its columns."""
    rules, params = draw.rules, draw.rules.params
    tokens = np.array([*draw.committed, *draw.drafted], dtype=np.int64)
    reply = tokens[rules.num_prompt_tokens :]

    def find(wanted: Ids) -> tuple[Ids, Ids]:
        """The columns of those wanted tokens that have one, and their places in `wanted`."""
        if token_ids is None:
            places = np.flatnonzero(wanted < len(logits))
            return wanted[places], places
        return np.intersect1d(token_ids, wanted, assume_unique=True, return_indices=True)[1:]

    if params.logit_bias:
        columns, places = find(np.array(list(params.logit_bias), dtype=np.int64))
        logits[columns] += np.array(list(params.logit_bias.values()), dtype=np.float32)[places]
    if params.repetition_penalty != 1:
        columns, _ = find(np.unique(tokens))
        seen, penalty = logits[columns].astype(np.float64), params.repetition_penalty
        with np.errstate(over="ignore"):
            logits[columns] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-_SAFE_LOGIT, _SAFE_LOGIT)
    if params.presence_penalty or params.frequency_penalty:
        distinct, counts = np.unique(reply, return_counts=True)
        columns, places = find(distinct)
        logits[columns] -= params.presence_penalty + params.frequency_penalty * counts[places]
    if len(reply) < params.min_tokens:
        columns, _ = find(np.array(list(rules.end_tokens), dtype=np.int64))
        if len(columns) < len(logits):  # a drafter's few candidates may all be end tokens, and it must name one
            logits[columns] = -np.inf


def shape(logits: Floats, temperature: float, top_k: int, top_p: float, min_p: float) -> Floats:
    """Log-probabilities up to a constant, with minus infinity for what is cut. A tie at a cut is kept whole."""
    with np.errstate(over="ignore"):
        scaled: Floats = (logits - logits.max(1, keepdims=True)) / np.float32(np.clip(temperature, *_TEMPERATURE_RANGE))
    if 0 < top_k < scaled.shape[1]:
        _cut(scaled, _largest(scaled, top_k)[:, -1:])
    if top_p < 1:
        _cut(scaled, _nucleus_floor(scaled, top_p))
    if min_p > 0:
        _cut(scaled, np.log([[min_p]]).astype(np.float32))
    return scaled


def probabilities(shaped: Floats) -> Floats:
    weights = np.exp(shaped)
    normalised: Floats = weights / weights.sum(1, keepdims=True)
    return normalised


def _cut(scaled: Floats, floors: Floats) -> None:
    np.putmask(scaled, scaled < floors, -np.inf)


def _largest(rows: Floats, count: int) -> Floats:
    """In descending order."""
    return np.sort(np.partition(rows, -count, axis=1)[:, -count:], axis=1)[:, ::-1]


def _nucleus_floor(scaled: Floats, top_p: float) -> Floats:
    weights = np.exp(scaled)
    totals = weights.sum(1, keepdims=True)
    # Tokens this unlikely cannot together make up what top_p leaves out, so only the others need sorting.
    counts = np.count_nonzero(weights >= totals * np.float32((1 - top_p) / scaled.shape[1]), axis=1).clip(min=1)
    best = _largest(scaled, int(counts.max()))
    short = np.exp(np.ascontiguousarray(best)).cumsum(1, dtype=np.float64) < top_p * totals.astype(np.float64)
    return np.take_along_axis(best, np.minimum(short.sum(1), counts - 1)[:, None], axis=1)
