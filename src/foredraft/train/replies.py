"""The engine writes replies, and a drafter that never drafts records the target's states."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from foredraft.drafters.recorder import Recorder
from foredraft.engine.loading import Loaded
from foredraft.engine.prompts import EncodedPrompt, encode_prompts
from foredraft.engine.reply import Reply
from foredraft.errors import PromptError
from foredraft.loops import loop_start
from foredraft.prompt_files import Prompt
from foredraft.request import SamplingParams
from foredraft.train.prompt_pool import PromptPool
from foredraft.train.recipe import Recipe
from foredraft.train.samples import STORED_DTYPE, Sample, SampleStore

_log = logging.getLogger(__name__)

SHARD_BYTES = 64_000_000

_SAVE_SECONDS = 60
_HELD_OUT_EVERY = 8  # of the first requests
_MAX_WARNINGS = 10


class ReplyWriter:
    """It goes through the prompts again and again, so a run never lacks new text. Only the first pass is greedy.

    Between calls of `write`, unfinished replies wait in the engine.
    """

    def __init__(self, loaded: Loaded, taps: Sequence[int], pool: PromptPool, recipe: Recipe, *, raw: bool) -> None:
        """Raises the first prompt's error if none is usable."""
        self._recorder = Recorder([*taps, loaded.target.spec.stack.num_layers], STORED_DTYPE)
        self.engine = replace(loaded, drafters=[self._recorder], planned=False).uncached().engine()
        self.token_bytes = len(self._recorder.taps) * loaded.target.spec.stack.hidden_size * STORED_DTYPE.itemsize
        self._pool, self._recipe, self._raw = pool, recipe, raw
        self._running: dict[Reply, int | None] = {}  # with its number, if it is held out
        self._errors: dict[int, PromptError] = {}  # by the id of the prompt
        if not any(self.encode(prompt, warn=False) for prompt in pool.learned):
            raise next(iter(self._errors.values()))
        self._errors.clear()

    def open(self, folder: Path) -> None:
        self.learned, self.held_out = SampleStore(folder, "replies"), SampleStore(folder, "held-out")
        self.counts = {"seconds": 0.0, "requests": 0, "replies": 0, "reply_tokens": 0} | self.learned.note
        self._held_out_done: list[int] = self.held_out.note.get("numbers", [])
        self._requests = self._all_requests()

    def encode(self, prompt: Prompt, *, warn: bool = True) -> EncodedPrompt | None:
        """Large data sets have a few prompts that do not fit, and those are left out."""
        if id(prompt) not in self._errors:
            try:
                return encode_prompts(self.engine, [prompt], raw=self._raw)[0]
            except PromptError as error:
                self._errors[id(prompt)] = PromptError(str(error))
                if warn and len(self._errors) <= _MAX_WARNINGS:
                    _log.warning(
                        "left out%s: %s", ", with no more warnings" * (len(self._errors) == _MAX_WARNINGS), error
                    )
        return None

    def write(self, seconds: float, new_bytes: float, disk_bytes: float, report: Callable[[], None]) -> None:
        """Go on until `seconds` were spent on writing in all, or `new_bytes` are added. Old replies make room."""
        started, saved_at = time.monotonic() - self.counts["seconds"], self.counts["seconds"]
        unsaved: list[tuple[Sample, int | None]] = []
        for step in itertools.count():
            # Requests join one by one, so that a short run is not spent on prefill alone.
            if len(self._running) < self.engine.limits.max_num_seqs and (
                step % 2 == 0 or step > 128 or not self._running
            ):
                self._submit()
            finished = self.engine.step()
            self.counts["seconds"] = now = time.monotonic() - started
            unsaved += self._samples(list(self._running) if now >= seconds else finished)
            size = sum(len(sample.tokens) for sample, _ in unsaved) * self.token_bytes
            if (over := now >= seconds) or size >= min(SHARD_BYTES, new_bytes) or now > saved_at + _SAVE_SECONDS:
                self._save(unsaved, disk_bytes)
                unsaved, saved_at, new_bytes = [], now, new_bytes - size
            report()
            if over or new_bytes <= 0:
                return

    def _all_requests(self) -> Iterator[tuple[Prompt, int, int | None]]:
        """Each prompt, with the number of times that it was asked before, and its number if it is held out."""
        numbers = (number for number in range(len(self._pool.held_out)) if number not in self._held_out_done)
        for turn in itertools.count():
            if turn % _HELD_OUT_EVERY == 1 and (number := next(numbers, None)) is not None:
                yield self._pool.held_out[number], 0, number
            repeats, index = divmod(int(self.counts["requests"]), len(self._pool.learned))
            self.counts["requests"] += 1
            yield self._pool.learned[index], repeats, None

    def _submit(self) -> None:
        for prompt, repeats, number in self._requests:
            if encoded := self.encode(prompt):
                temperature, seed = self._recipe.repeat_temperature if repeats else 0, int(self.counts["requests"])
                params = SamplingParams(temperature=temperature, seed=seed, max_tokens=self._recipe.max_reply_tokens)
                self._running[self.engine.submit(encoded.tokens, params, encoded.see())] = number
                return

    def _samples(self, replies: Sequence[Reply]) -> Iterator[tuple[Sample, int | None]]:
        """An unfinished reply counts as it is. A loop is easy to draft and teaches little, so it is cut off."""
        for reply in replies:
            request, number = reply.request, self._running.pop(reply)
            self.engine.release(reply)
            tokens = request.tokens[: request.num_prompt_tokens] + reply.token_ids[: loop_start(reply.token_ids)]
            states = self._recorder.take(request.id)[: len(tokens) - 1]
            sample = Sample(request.num_prompt_tokens, torch.tensor(tokens), states.detach)
            if sample.anchors:
                yield sample, number

    def _save(self, samples: Sequence[tuple[Sample, int | None]], disk_bytes: float) -> None:
        if held_out := [(sample, number) for sample, number in samples if number is not None]:
            self._held_out_done += [number for _, number in held_out]
            self.held_out.add([sample for sample, _ in held_out], {"numbers": self._held_out_done})
        if learned := [sample for sample, number in samples if number is None]:
            self.counts["replies"] += len(learned)
            self.counts["reply_tokens"] += sum(len(sample.anchors) + 1 for sample in learned)
            self.learned.add(learned, self.counts)
            self.learned.keep_newest(disk_bytes - self.held_out.num_bytes)
