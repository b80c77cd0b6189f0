"""Tokens as text, which is all that two vocabularies have in common."""

from collections.abc import Mapping

from foredraft.adapt.pieces import Pieces
from foredraft.checkpoints.tokenizer import Tokenizer

_TOKENS_AT_ONCE = 8192


def token_texts(tokenizer: Tokenizer, vocab_size: int) -> Pieces[list[str]]:
    """What each token adds to a text. It is empty for a special token, and for a part of a character."""
    lead = tokenizer.encode("a", templated=True)  # a text's first token may lose its space
    num_leading = len(tokenizer.decode(lead))
    texts = []
    for token in range(vocab_size):
        text = tokenizer.decode([*lead, token])[num_leading:]
        texts.append("" if "\ufffd" in text else text)
        if not token % _TOKENS_AT_ONCE:
            yield
    return texts


def spell(text: str, tokens: Mapping[str, int]) -> list[int]:
    """In these tokens, the longest first. It is empty if they lack a character."""
    spelled = []
    while text:
        length = next((length for length in range(len(text), 0, -1) if text[:length] in tokens), 0)
        if not length:
            return []
        spelled.append(tokens[text[:length]])
        text = text[length:]
    return spelled
