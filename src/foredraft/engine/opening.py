"""The keys and values of what a chat template writes before any user's text, kept on disk for the next start.

Some templates open with hundreds of tokens, which take longer to read than the model takes to load. The pages come back
as an ordinary prefix hit, so on the native kernels, the only ones served here, no logit changes.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from foredraft.chat.conversation import Dialogue
from foredraft.core.batch import PAGE_SIZE, num_matching
from foredraft.core.cache_entries import CacheEntry, Kind
from foredraft.core.config import EngineConfig
from foredraft.core.errors import ForedraftError
from foredraft.core.memory import read_into
from foredraft.core.request import SamplingParams
from foredraft.core.sequence import Request
from foredraft.engine.core import Engine

_LEAST_PAGES = 2
_FILE = "pages"


@contextmanager
def keeping_opening(engine: Engine, config: EngineConfig) -> Iterator[None]:
    """For a new engine. If the opening was not kept yet and a prompt within the block has it, it is kept now."""
    opening = _opening_of(engine, config)
    was_kept = opening is not None and opening.restore()
    yield
    if opening and not was_kept and _is_restorable(engine):
        opening.keep()


def prepare_opening(engine: Engine, config: EngineConfig) -> None:
    """The same without a prompt."""
    opening = _opening_of(engine, config)
    if opening and not opening.restore():
        opening.read()
        opening.keep()


class _Opening:
    def __init__(self, engine: Engine, tokens: Sequence[int]) -> None:
        target = engine.target
        self._engine = engine
        self._pages = engine.scheduler.pages
        self._count = (len(tokens) - 1) // PAGE_SIZE  # a page is known by the token after it too
        self._tokens = list(tokens[: self._count * PAGE_SIZE + 1])
        rotations = [rotary([1]).tolist() for rotary in target.spec.rotaries]  # which may follow --max-model-len
        # Not the tokens: a template that writes the date would leave an entry for each day.
        key = [target.cached_as, target.ops.description, str(target.cache_shape.dtype), rotations, self._count]
        self._entry = CacheEntry(Kind.OPENING, key, target.spec.name)

    def restore(self) -> bool:
        if self._count > self._pages.num_available or not self._entry.use():
            return False
        parts = [layers.new_empty((len(layers), self._count, *layers.shape[2:])) for layers in self._banks()]
        try:
            with (self._entry.path / _FILE).open("rb", buffering=0) as file:
                offset = 0
                for part in parts:
                    read_into(_bytes_of(part), file.fileno(), offset)
                    offset += part.nbytes
                if os.pread(file.fileno(), hashlib.sha256().digest_size, offset) != self._check(parts):
                    return False
        except OSError:
            return False
        request = self._request()
        request.pages = [self._pages.take() for _ in range(self._count)]
        for layers, part in zip(self._banks(), parts, strict=True):
            layers[:, request.pages] = part
        request.num_cached = len(self._tokens)
        self._pages.publish(request)
        self._pages.release(request)
        return True

    def read(self) -> None:
        reply = self._engine.submit(self._tokens, SamplingParams(max_tokens=1))
        while self._engine.is_running(reply):
            self._engine.step()

    def keep(self) -> None:
        pages = list(self._pages.look_up(self._request()).pages)
        if len(pages) < self._count:
            return
        parts = [layers[:, pages] for layers in self._banks()]
        with suppress(OSError), self._entry.writing(_FILE) as temporary, temporary.open("wb") as file:
            file.writelines([*(_bytes_of(part).numpy().data for part in parts), self._check(parts)])

    def _request(self) -> Request:
        length = len(self._tokens)
        return Request(-1, self._tokens, length, length, speculate=bool(self._engine.drafters))

    def _banks(self) -> list[Tensor]:
        """Each is [layers, pages, ...]."""
        return [layers for bank in self._engine.cache.kv.banks for layers in (bank.keys, bank.values)]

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
    """Whether the target's full pages, in this process, are all that a prefix hit needs."""
    target, pages = engine.target, engine.scheduler.pages
    if not (target.cached_as and hasattr(target.ops, "layout") and target.group.size == 1):
        return False
    has_more = pages.windows or pages.rules.state_bytes or pages.rules.page_bytes > target.cache_shape.page_bytes
    return bool(pages.rules.capacity_bytes) and not has_more


def _opening_tokens(engine: Engine) -> list[int]:
    """What two conversations with nothing in common begin with."""
    tokenizer = engine.tokenizer
    try:
        prompts = [tokenizer.render(Dialogue.of([{"role": "user", "content": text}])) for text in ("a", "7")]
    except ForedraftError:
        return []
    first, second = (tokenizer.encode(prompt, templated=True) for prompt in prompts)
    return first[: num_matching(first, second)]


def _bytes_of(part: Tensor) -> Tensor:
    return part.contiguous().view(-1).view(torch.uint8)
