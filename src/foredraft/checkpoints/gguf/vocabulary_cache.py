"""A GGUF file's tokenizer, built once. A later start reads neither its tokens nor its merges."""

from contextlib import suppress

import tokenizers
from tokenizers import Tokenizer

from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.vocabulary import build_tokenizer
from foredraft.core.cache_entries import CacheEntry, Kind
from foredraft.core.files import stamps

_VERSION = 3  # of what `build_tokenizer` makes
_FILE = "tokenizer.json"


def cached_tokenizer(name: str, container: Container) -> Tokenizer:
    entry = CacheEntry(Kind.TOKENIZER, [_VERSION, tokenizers.__version__, stamps([container.path])], name)
    if entry.use():
        with suppress(Exception):  # which is what the library raises for a missing or damaged file
            return Tokenizer.from_file(str(entry.path / _FILE))
    tokenizer = build_tokenizer(name, container.metadata)
    with suppress(OSError), entry.writing(_FILE) as temporary:  # the next start is slower, and no more
        temporary.write_text(tokenizer.to_str(), encoding="utf-8")
    return tokenizer
