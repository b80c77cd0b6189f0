"""The first phase: the engine writes replies, and a drafter that never drafts records the target's states."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foredraft.batch import Batch, Draft
from foredraft.cache.kv import NO_CACHE, KVCache
from foredraft.drafters.protocol import DraftQuery
from foredraft.engine.loading import Loaded
from foredraft.engine.prompts import encode_prompts
from foredraft.engine.reply import Reply
from foredraft.prompt_files import Prompt
from foredraft.request import SamplingParams
from foredraft.train.samples import STORED_DTYPE, Sample, SampleStore

_SAMPLES_PER_SHARD = 32


class Recorder:
    cache_shape = NO_CACHE

    def __init__(self, taps: Sequence[int]) -> None:
        self.taps = taps
        self._states: defaultdict[int, list[Tensor]] = defaultdict(list)

    def observe(self, rows: Batch, features: Tensor | None, cache: KVCache) -> None:
        assert features is not None, "a recorder has taps"
        for span, (start, end) in zip(rows.spans, itertools.pairwise(rows.row_starts), strict=True):
            self._states[span.request_id].append(features[start:end].to(STORED_DTYPE))

    def propose(self, queries: Sequence[DraftQuery], cache: KVCache) -> list[Draft]:
        return [Draft() for _ in queries]

    def release(self, request_id: int) -> None:
        """The states wait for `take`."""

    def take(self, request_id: int) -> Tensor:
        return torch.cat(self._states.pop(request_id))


class ReplyWriter:
    def __init__(
        self, loaded: Loaded, taps: Sequence[int], prompts: Sequence[Prompt], max_tokens: int, *, raw: bool = False
    ) -> None:
        self._recorder = Recorder([*taps, loaded.target.spec.stack.num_layers])
        self._engine = replace(loaded, drafter=self._recorder).engine()
        self._params = SamplingParams(temperature=0, max_tokens=max_tokens)
        self.prompts = encode_prompts(self._engine, prompts, raw=raw)

    def write(self, store: SampleStore, seconds: float, report: Callable[[float, int], None]) -> None:
        """Add replies until the store's time reaches `seconds` or the prompts run out.

        `report` gets the seconds spent and the number of replies so far.
        """
        answered = {sample.prompt_index for sample in store.samples}
        unanswered = (index for index in range(len(self.prompts)) if index not in answered)
        started = time.monotonic() - store.seconds
        unsaved: list[Sample] = []

        def elapsed() -> float:
            return time.monotonic() - started

        for finished in self._steps(unanswered, lambda: elapsed() >= seconds):
            unsaved += finished
            if len(unsaved) >= _SAMPLES_PER_SHARD:
                store.add(unsaved, elapsed() - store.seconds)
                unsaved = []
            report(elapsed(), len(store.samples) + len(unsaved))
        if unsaved:
            store.add(unsaved, elapsed() - store.seconds)

    def _steps(self, indices: Iterator[int], out_of_time: Callable[[], bool]) -> Iterator[list[Sample]]:
        """The samples that each step finishes. When time runs out, the unfinished replies count as they are."""
        running: dict[Reply, int] = {}
        for step in itertools.count():
            if out_of_time():
                break
            # Requests join one by one, so that a short run is not spent on prefill alone.
            if step % 2 == 0 or not running:
                for index in itertools.islice(indices, len(running) < self._engine.limits.max_num_seqs):
                    running[self._engine.submit(self.prompts[index], self._params)] = index
            if not running:
                break
            yield [self._sample(reply, running.pop(reply)) for reply in self._engine.step()]
        for reply in running:
            self._engine.release(reply)
        yield [self._sample(reply, index) for reply, index in running.items() if reply.request.decoding]

    def _sample(self, reply: Reply, prompt_index: int) -> Sample:
        request = reply.request
        states = self._recorder.take(request.id)
        return Sample(prompt_index, request.num_prompt_tokens, torch.tensor(request.tokens), states)
