"""A fitted drafter's tables by token, in its new target's vocabulary.

A token that the bundled drafter knows keeps its rows, and any other gets them from the pieces that spell it. Only the
commonest embeddings are shipped, so a regression from the target's own embedding gives the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.adapt.pieces import Pieces
from foredraft.adapt.ridge import ridge
from foredraft.adapt.samples import STORED_DTYPE, Sample
from foredraft.adapt.source import Source
from foredraft.adapt.spelling import spell, token_texts
from foredraft.drafters.dspark import MARKOV_IN, MARKOV_OUT, DSparkSpec
from foredraft.drafters.vocabulary import EMBEDDING, TOKEN_OFFSETS
from foredraft.engine.loading import Loaded
from foredraft.target.decoder import Target
from foredraft.target.spec import HEAD

_TOKENS_AT_ONCE = 2048
_PENALTY = 0.05  # of the rows
_MEAN_SHARE_IN = 0.5  # of the pieces' mean in a token that is read; the rest is its last piece
_MEAN_SHARE_OUT = 0.3  # and in one that is guessed, whose rest is its first piece
_UNSEEN_COUNT = 0.05  # for a token of several pieces, where one that the drafter knows starts at 1
_MOST_DRIFT = 0.25  # of the variance
_EARLY_TOKENS = 6000  # vocabularies list their commonest tokens first


@dataclass(frozen=True)
class _Spellings:
    """The source's tokens for each of the target's. One that has none stands as the source's mask, unknown."""

    pieces: list[list[int]]
    known: Tensor

    def lengths(self) -> Tensor:
        return torch.tensor([len(pieces) for pieces in self.pieces])

    def firsts(self) -> Tensor:
        return torch.tensor([pieces[0] for pieces in self.pieces])

    def blend(self, table: Tensor, ids: Tensor, leading: int, mean_share: float) -> Tensor:
        """Between the row of each token's `leading` piece and the mean of all."""
        spelled = [self.pieces[id] for id in ids.tolist()]
        lengths = torch.tensor([len(pieces) for pieces in spelled])
        flat = torch.tensor([piece for pieces in spelled for piece in pieces])
        means = functional.embedding_bag(flat, table, lengths.cumsum(0) - lengths)
        return table[[pieces[leading] for pieces in spelled]].lerp_(means, mean_share)


def fit_tables(
    loaded: Loaded,
    spec: DSparkSpec,
    source: Source,
    bundled: Mapping[str, Tensor],
    bundled_mask: int,
    samples: Sequence[Sample],
) -> Pieces[tuple[dict[str, Tensor], Tensor]]:
    """The tables, and the tokens of the head's rows."""
    texts = yield from token_texts(loaded.tokenizer, spec.vocab_size)
    drafted_ids = bundled[TOKEN_OFFSETS] + torch.arange(len(bundled[TOKEN_OFFSETS]))
    if texts == source.texts and _has_kept_its_embedding(loaded.target, source):
        return (yield from _borrowed(loaded.target, spec, bundled_mask, drafted_ids)), drafted_ids
    source_ids = {text: id for id, text in enumerate(source.texts) if text}
    twins = {id: source_ids[text] for id, text in enumerate(texts) if text in source_ids}
    embedding, is_known = yield from _source_embedding(loaded.target, source, twins)
    usable = {text: id for text, id in source_ids.items() if is_known.numpy()[id]}
    specials = dict.fromkeys(loaded.tokenizer.end_tokens, source.end_token) | {spec.mask_token: bundled_mask}
    spellings = yield from _spellings(texts, usable, specials, bundled_mask)

    embedded, markov_in = [], []
    for ids in torch.arange(spec.vocab_size).split(_TOKENS_AT_ONCE):
        embedded.append(spellings.blend(embedding, ids, -1, _MEAN_SHARE_IN).to(STORED_DTYPE))
        markov_in.append(spellings.blend(bundled[MARKOV_IN], ids, -1, _MEAN_SHARE_IN))
        yield
    tables = {EMBEDDING: torch.cat(embedded), MARKOV_IN: torch.cat(markov_in)}
    yield

    markov_out = torch.zeros(len(embedding), spec.rank).index_copy_(0, drafted_ids, bundled[MARKOV_OUT])
    token_ids, log_shares = _vocabulary(spec, spellings, drafted_ids, samples)
    yield
    head = spellings.blend(embedding, token_ids, 0, _MEAN_SHARE_OUT)
    tables[HEAD] = head.addr_(log_shares, source.constant).to(STORED_DTYPE)
    tables[MARKOV_OUT] = spellings.blend(markov_out, token_ids, 0, _MEAN_SHARE_OUT)
    return tables, token_ids


def _has_kept_its_embedding(target: Target, source: Source) -> bool:
    """As a fine-tune of the source has. Its rows are then better than the shipped ones, which are rounded."""
    rows = target.embedding.rows(source.embedded_ids.tolist()).cpu()
    if rows.shape != source.embedding.shape:
        return False
    return bool((rows - source.embedding).square().mean() < _MOST_DRIFT * source.embedding.var(0).mean())


def _borrowed(target: Target, spec: DSparkSpec, bundled_mask: int, drafted_ids: Tensor) -> Pieces[dict[str, Tensor]]:
    parts = []
    for ids in torch.arange(spec.vocab_size).split(_TOKENS_AT_ONCE):
        parts.append(target.embedding.rows(ids.tolist()).to("cpu", STORED_DTYPE))
        yield
    embedding = torch.cat(parts)
    head = embedding[drafted_ids]
    embedding[spec.mask_token] = embedding[bundled_mask].clone()
    return {EMBEDDING: embedding, HEAD: head}


def _source_embedding(target: Target, source: Source, twins: Mapping[int, int]) -> Pieces[tuple[Tensor, Tensor]]:
    """With whether each row is known. `twins` has the source's token for each of the target's with the same text."""
    mean = source.embedding.mean(0)
    embedding = mean.repeat(len(source.texts), 1).index_copy_(0, source.embedded_ids, source.embedding)
    is_known = torch.zeros(len(embedding), dtype=torch.bool).index_fill_(0, source.embedded_ids, True)
    own_ids, source_ids = torch.tensor([list(twins), list(twins.values())], dtype=torch.long)
    is_shipped = is_known[source_ids]
    if not is_shipped.any():
        return embedding, is_known
    yield
    inputs = target.embedding.rows(own_ids[is_shipped].tolist()).cpu()
    centre = inputs.mean(0)
    scale = 1 / inputs.sub_(centre).square().mean().sqrt().clamp(min=1e-12)
    outputs = embedding[source_ids[is_shipped]] - mean
    weights = yield from ridge(target.ops, inputs.mul_(scale), outputs, _PENALTY * len(inputs))
    for start in range(0, int((~is_shipped).sum()), _TOKENS_AT_ONCE):
        own, ids = (each[~is_shipped][start : start + _TOKENS_AT_ONCE] for each in (own_ids, source_ids))
        embedding[ids] = mean + target.ops.matmul((target.embedding.rows(own.tolist()).cpu() - centre) * scale, weights)
        yield
    return embedding, is_known.index_fill_(0, source_ids, True)


def _spellings(
    texts: Sequence[str], usable: Mapping[str, int], specials: Mapping[int, int], unknown: int
) -> Pieces[_Spellings]:
    spelled = []
    for id, text in enumerate(texts):
        spelled.append([specials[id]] if id in specials else spell(text, usable))
        if not id % (4 * _TOKENS_AT_ONCE):
            yield
    return _Spellings([pieces or [unknown] for pieces in spelled], torch.tensor([bool(pieces) for pieces in spelled]))


def _vocabulary(
    spec: DSparkSpec, spellings: _Spellings, drafted_ids: Tensor, samples: Sequence[Sample]
) -> tuple[Tensor, Tensor]:
    """The tokens to guess among, with the log of each one's share among those that begin with the same piece.

    The drafter foresees that piece, and the target's replies tell how it usually goes on.
    """
    replies = torch.cat([sample.tokens[sample.num_prompt_tokens :] for sample in samples])
    counts = replies.bincount(minlength=spec.vocab_size).float()
    firsts = spellings.firsts()
    is_foreseen = spellings.known & torch.isin(firsts, drafted_ids)
    is_whole = is_foreseen & (spellings.lengths() == 1)
    is_early = is_foreseen & (torch.arange(spec.vocab_size) < _EARLY_TOKENS)
    merits = 4 * (counts > 0) + 2 * (is_whole | is_early) + is_foreseen
    merits[spec.mask_token] = -1
    token_ids = merits.argsort(descending=True, stable=True)[: spec.draft_vocab_size].sort().values
    weights = (counts + torch.where(is_whole, 1, _UNSEEN_COUNT))[token_ids]
    totals = firsts[token_ids].bincount(weights)
    return token_ids, (weights / totals[firsts[token_ids]]).log()
