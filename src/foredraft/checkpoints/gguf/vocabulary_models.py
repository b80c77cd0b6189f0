"""The three kinds of vocabulary in GGUF files, each as the tokenizer that it was converted from."""

from collections.abc import Iterator, Mapping, Sequence

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from foredraft.checkpoints.gguf.vocabulary_splits import Splitting

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
Merge = tuple[str, str]


def byte_level(ids: dict[str, int], merges: Sequence[Merge], splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitting.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def of_pieces(ids: dict[str, int], merges: Sequence[Merge], unknown: str | None, prefix: str) -> Tokenizer:
    """SentencePiece's way. `prefix` says when text between control tokens gets a space: always, first or never."""
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    escape = normalizers.Replace(" ", SPACE)
    if prefix == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    elif prefix == "always":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), escape])
    else:
        tokenizer.normalizer = escape
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if prefix == "never" else [*steps, decoders.Strip(" ", left=1)])
    return tokenizer


def merges_by_score(scores: Mapping[str, float]) -> list[Merge]:
    """SentencePiece joins whichever neighbours make the piece with the best score. `scores` is in the order of ids,
    which breaks ties: a file that was made from a tokenizer.json has one score for all pieces.
    """
    return [merge for piece in sorted(scores, key=lambda piece: -scores[piece]) for merge in _halves(piece, scores)]


def _halves(piece: str, pieces: Mapping[str, float]) -> Iterator[Merge]:
    """The longer left half comes first, so that a run of one character grows from its start."""
    for cut in range(len(piece) - 1, 0, -1):
        if piece[:cut] in pieces and piece[cut:] in pieces:
            yield piece[:cut], piece[cut:]
