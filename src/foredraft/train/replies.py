"""The first phase: the engine writes replies, and a drafter that never drafts records the target's states."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from foredraft.drafters.recorder import Recorder
from foredraft.engine.loading import Loaded
from foredraft.engine.prompts import encode_prompts
from foredraft.engine.reply import Reply
from foredraft.prompt_files import Prompt
from foredraft.request import SamplingParams
from foredraft.train.samples import STORED_DTYPE, Sample, SampleStore

_SAMPLES_PER_SHARD = 32


class ReplyWriter:
    def __init__(
        self, loaded: Loaded, taps: Sequence[int], prompts: Sequence[Prompt], max_tokens: int, *, raw: bool = False
    ) -> None:
        self._recorder = Recorder([*taps, loaded.target.spec.stack.num_layers], STORED_DTYPE)
        self._engine = replace(loaded, drafter=self._recorder).uncached().engine()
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
                    prompt = self.prompts[index]
                    running[self._engine.submit(prompt.tokens, self._params, prompt.see())] = index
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
