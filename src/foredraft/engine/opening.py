"""The keys and values of what a chat template writes before any user's text, kept on disk for the next start.

Some templates open with hundreds of tokens, which take longer to read than the model takes to load. The pages come back
as an ordinary prefix hit, so on the native kernels, the only ones served here, no logit changes.

A drafter's pages are not kept, since its weights may change and may have learned from users' text. It fills them at
each start from the target's features, which are kept.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from foredraft.cache.kv import KVCache
from foredraft.cache.prefix import Hit
from foredraft.chat.conversation import Dialogue
from foredraft.core.batch import PAGE_SIZE, Batch, Span, chain_parents, num_matching
from foredraft.core.cache_entries import CacheEntry, Kind
from foredraft.core.config import EngineConfig
from foredraft.core.errors import ForedraftError
from foredraft.core.memory import read_into
from foredraft.core.sequence import Request
from foredraft.engine.core import Engine

_LEAST_PAGES = 2
_FILE = "pages"
_REQUEST_ID = -1


@contextmanager
def keeping_opening(engine: Engine, config: EngineConfig) -> Iterator[None]:
    """For a new engine. If the opening was not kept yet and a prompt within the block has it, it is kept now."""
    opening = _opening_of(engine, config)
    was_kept = opening is not None and opening.restore()
    yield
    if opening and not was_kept and (opening := _opening_of(engine, config)):  # the drafters may be others by now
        opening.keep_if_met()


def prepare_opening(engine: Engine, config: EngineConfig) -> None:
    """The same without a prompt."""
    opening = _opening_of(engine, config)
    if opening and not opening.restore():
        opening.read_and_keep()


class _Opening:
    """The file holds the target's banks, its features, and a check of these and the tokens."""

    def __init__(self, engine: Engine, tokens: Sequence[int]) -> None:
        target = engine.target
        self._engine = engine
        self._pages = engine.scheduler.pages
        self._count = (len(tokens) - 1) // PAGE_SIZE  # a page is known by the token after it too
        self._tokens = list(tokens[: self._count * PAGE_SIZE + 1])
        self._followers = [each for each in engine.drafting.followers if each.drafter.cache_shape.paged]
        self._taps = sorted({tap for each in self._followers for tap in each.drafter.taps})
        rotations = [rotary([1]).tolist() for rotary in target.spec.rotaries]  # which may follow --max-model-len
        arithmetic = [target.ops.description, torch.__version__, str(target.cache_shape.dtype), rotations]
        # Not the tokens: a template that writes the date would leave an entry for each day.
        key = [target.cached_as, arithmetic, self._taps, self._count]
        self._entry = CacheEntry(Kind.OPENING, key, target.spec.name)

    def restore(self) -> bool:
        if self._count >= self._pages.num_available or not self._entry.use():
            return False
        banks = _banks(self._engine.cache.kv)
        parts = [layers.new_empty((len(layers), self._count, *layers.shape[2:])) for layers in banks]
        features = self._new_features()
        if not self._load([*parts, features]):
            return False
        request = self._request()
        self._pages.share(request, Hit())
        request.pages = [self._pages.take() for _ in range(self._count + 1)]
        for layers, part in zip(banks, parts, strict=True):
            layers[:, request.pages[:-1]] = part
        for rows, batch in self._chunks(request.pages):
            self._pages.begin_pass({request: len(batch.tokens)})
            self._show_drafters(batch, features[rows])
            request.num_cached += len(batch.tokens)
            self._pages.publish(request)
        for follower in self._followers:
            follower.release(request.id)
        self._pages.release(request)
        return True

    def keep_if_met(self) -> None:
        hit = self._pages.look_up(self._request())
        if hit.num_known_pages < self._count:
            return
        if self._taps or len(hit.pages) < self._count:  # the engine has no features left
            self.read_and_keep()
        else:
            banks = _banks(self._engine.cache.kv)
            self._keep(lambda: [*(layers[:, list(hit.pages)] for layers in banks), self._new_features()])

    def read_and_keep(self) -> None:
        self._keep(self._read)

    def _read(self) -> list[Tensor]:
        target = self._engine.target
        cache = target.new_cache(self._count + 1, 1)
        features = self._new_features()
        for rows, batch in self._chunks(range(self._count + 1)):
            if (tapped := target.forward(batch, cache, self._taps).features) is not None:
                features[rows] = tapped.reshape_as(features[rows])
        return [*(layers[:, :-1] for layers in _banks(cache.kv)), features]

    def _show_drafters(self, batch: Batch, features: Tensor) -> None:
        for follower in self._followers:
            places = [self._taps.index(tap) for tap in follower.drafter.taps]
            follower.drafter.observe(batch, features[:, places].flatten(1) if places else None, follower.cache)

    def _chunks(self, pages: Sequence[int]) -> Iterator[tuple[slice, Batch]]:
        size = self._engine.limits.max_rows
        for start in range(0, len(self._tokens), size):
            rows = slice(start, start + size)
            tokens = self._tokens[rows]
            yield rows, Batch.of([Span(_REQUEST_ID, tokens, chain_parents(len(tokens)), start, pages)])

    def _load(self, parts: Sequence[Tensor]) -> bool:
        with suppress(OSError), (self._entry.path / _FILE).open("rb", buffering=0) as file:
            offset = 0
            for part in parts:
                read_into(_bytes_of(part), file.fileno(), offset)
                offset += part.nbytes
            return os.pread(file.fileno(), hashlib.sha256().digest_size, offset) == self._check(parts)
        return False

    def _keep(self, make: Callable[[], Sequence[Tensor]]) -> None:
        """The file is opened first, or a cache that cannot be written would cost a reading at every start."""
        with suppress(OSError), self._entry.writing(_FILE) as temporary, temporary.open("wb") as file:
            parts = make()
            file.writelines([*(_bytes_of(part).numpy().data for part in parts), self._check(parts)])

    def _request(self) -> Request:
        length = len(self._tokens)
        return Request(_REQUEST_ID, self._tokens, length, length, speculate=bool(self._engine.drafters))

    def _new_features(self) -> Tensor:
        return torch.empty(len(self._tokens), len(self._taps), self._engine.target.spec.hidden_size)

    def _check(self, parts: Sequence[Tensor]) -> bytes:
        hashed = hashlib.sha256(repr(self._tokens).encode())
        for part in parts:
            hashed.update(_bytes_of(part).numpy().data)
        return hashed.digest()


def _opening_of(engine: Engine, config: EngineConfig) -> _Opening | None:
    """A template's variables may be a user's text, and an adapter is no part of the entry's key."""
    if config.chat_template_kwargs or engine.target.weights.checkpoint.adapter or not _is_restorable(engine):
        return None
    tokens = _opening_tokens(engine)
    return _Opening(engine, tokens) if _LEAST_PAGES * PAGE_SIZE < len(tokens) < engine.limits.max_model_len else None


def _is_restorable(engine: Engine) -> bool:
    """Whether a prefix hit needs no recurrent state, and of the target only full pages in this process."""
    target, rules = engine.target, engine.scheduler.pages.rules
    if not (target.cached_as and hasattr(target.ops, "layout") and target.group.size == 1):
        return False
    return bool(rules.capacity_bytes) and not (rules.state_bytes or target.cache_shape.sliding_page_bytes)


def _opening_tokens(engine: Engine) -> list[int]:
    """What two conversations with nothing in common begin with."""
    tokenizer = engine.tokenizer
    try:
        prompts = [tokenizer.render(Dialogue.of([{"role": "user", "content": text}])) for text in ("a", "7")]
    except ForedraftError:
        return []
    first, second = (tokenizer.encode(prompt, templated=True) for prompt in prompts)
    return first[: num_matching(first, second)]


def _banks(cache: KVCache) -> list[Tensor]:
    """Each is [layers, pages, ...]."""
    return [layers for bank in cache.banks for layers in (bank.keys, bank.values)]


def _bytes_of(part: Tensor) -> Tensor:
    return part.contiguous().view(-1).view(torch.uint8)
