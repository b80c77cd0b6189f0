"""The target reads the calibration passages, and its states are kept on disk, so that little is ever read twice."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from foredraft.adapt.passages import Passage, can_think, read_passages
from foredraft.adapt.pieces import Pieces
from foredraft.adapt.samples import STORED_DTYPE, Sample, SampleStore
from foredraft.core.batch import pages_for
from foredraft.core.config import EngineConfig
from foredraft.core.request import SamplingParams
from foredraft.drafters.recorder import Recorder
from foredraft.engine.core import Engine
from foredraft.engine.loading import Loaded

_LONGEST_PASSAGE = 1024  # tokens, with the template's
_SAVE_SECONDS = 20
_SHARD_BYTES = 32_000_000
_NO_REPLY = SamplingParams(max_tokens=1, temperature=0)


def most_stored_tokens(loaded: Loaded) -> int:
    return len(read_passages()) * min(_LONGEST_PASSAGE, loaded.target.spec.context_length)


class Reading:
    """It goes on behind the passages that the folder has."""

    def __init__(self, loaded: Loaded, taps: Sequence[int], folder: Path) -> None:
        self._loaded = loaded
        self._taps = [*taps, loaded.target.spec.num_layers]
        self._length = min(_LONGEST_PASSAGE, loaded.target.spec.context_length)
        self.store = SampleStore(folder, "passages")
        self.passages = read_passages()
        self.numbers: list[int] = self.store.note.get("numbers", [])  # of the passages that the samples are of
        self.seconds: float = self.store.note.get("seconds", 0.0)
        self._unsaved: dict[int, Sample] = {}

    @property
    def num_read(self) -> int:
        return len(self.numbers) + len(self._unsaved)

    def read(self, rows_at_once: int) -> Pieces[None]:
        """A piece is one pass. Whoever stops early calls `save`."""
        recorder = Recorder(self._taps, STORED_DTYPE)
        engine = self._engine(recorder, rows_at_once)
        saved_at = time.monotonic()
        for number, passage in self._unread():
            prompt, reply = passage.encode(self._loaded.tokenizer)
            tokens = (prompt + reply)[: self._length]
            if len(tokens) < len(prompt) + 2:
                continue
            request = engine.submit(tokens[:-1], _NO_REPLY).request
            while engine.num_requests:
                yield
                started = time.monotonic()
                engine.step()
                self.seconds += time.monotonic() - started
            states = recorder.take(request.id)
            self._unsaved[number] = Sample(len(prompt), torch.tensor(tokens), states.__getitem__)
            if time.monotonic() > saved_at + _SAVE_SECONDS or len(self._unsaved) * states.nbytes > _SHARD_BYTES:
                self.save()
                saved_at = time.monotonic()
        self.save()

    def save(self) -> None:
        if self._unsaved:
            numbers = [*self.numbers, *self._unsaved]
            self.store.add(list(self._unsaved.values()), {"numbers": numbers, "seconds": self.seconds})
            self.numbers = numbers
            self._unsaved = {}

    def _unread(self) -> list[tuple[int, Passage]]:
        """For a model that will not think, thoughts come last."""
        unread = [(number, passage) for number, passage in enumerate(self.passages) if number not in self.numbers]
        if can_think(self._loaded.tokenizer) and self._loaded.config.reasoning != "off":
            return unread
        return sorted(unread, key=lambda each: each[1].thinks)

    def _engine(self, recorder: Recorder, rows_at_once: int) -> Engine:
        """Its prefix cache has room for the system prompts that a template writes by itself."""
        shape = self._loaded.target.cache_shape
        page_bytes = shape.full_page_bytes + shape.sliding_page_bytes
        config = EngineConfig(
            max_model_len=self._length,
            max_num_seqs=1,
            max_num_batched_tokens=rows_at_once,
            tensor_parallel_size=self._loaded.config.tensor_parallel_size,
            prefix_cache_bytes=2 * pages_for(self._length) * page_bytes + 4 * shape.seat_bytes,
        )
        return replace(self._loaded, config=config, drafters=[recorder], draft_tokens=0, planned=False).engine()
