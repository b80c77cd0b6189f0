"""The engine writes replies, and a drafter that never drafts records the target's states."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.samples import STORED_DTYPE, Sample, SampleStore
from foredraft.core.repetition import loop_start
from foredraft.drafters.recorder import Recorder
from foredraft.engine.loading import Loaded
from foredraft.engine.reply import Reply
from foredraft.train.prompt_pool import PromptPool
from foredraft.train.questions import Question, Questions

SHARD_BYTES = 64_000_000

_SAVE_SECONDS = 60
_LONGEST_REPLY_SECONDS = 180  # a kill loses the unfinished replies, so none may take longer
_ALWAYS_GIVEN_SECONDS = 30  # to a reply, so that the shortest run still writes several at once
_LEAST_WRITTEN_SHARE = 0.6  # of a reply in a short run, whose time would otherwise go to prompts
_HELD_OUT_DISK_SHARE = 0.2
_HELD_OUT_EVERY = 8  # of the first requests


class ReplyWriter:
    """It goes through the prompts again and again, so a run never lacks new text. Only the first pass is greedy.

    Between calls of `write`, unfinished replies wait in the engine.
    """

    def __init__(self, loaded: Loaded, taps: Sequence[int], pool: PromptPool, recipe: Recipe, *, raw: bool) -> None:
        """Raises the first prompt's error if none is usable."""
        self._recorder = Recorder([*taps, loaded.target.spec.num_layers], STORED_DTYPE)
        self.engine = replace(loaded, drafters=[self._recorder], planned=False).engine()
        self.token_bytes = len(self._recorder.taps) * loaded.target.spec.hidden_size * STORED_DTYPE.itemsize
        self._pool = pool
        self._recipe = recipe
        self._running: dict[Reply, int | None] = {}  # with its number, if it is held out
        self._begun: dict[Reply, float] = {}  # at these seconds of writing
        self.questions = Questions(self.engine, recipe, raw=raw)
        self.questions.require_one(pool.learned)

    def open(self, folder: Path, disk_bytes: float) -> None:
        self.learned = SampleStore(folder, "replies")
        self.held_out = SampleStore(folder, "held-out")
        self.counts = {"seconds": 0.0, "requests": 0, "replies": 0, "reply_tokens": 0} | self.learned.note
        self._held_out_done: list[int] = self.held_out.note.get("numbers", [])
        self._requests = self._all_requests()
        self._disk_bytes = disk_bytes
        self._held_out_room = _HELD_OUT_DISK_SHARE * disk_bytes - self.held_out.num_bytes

    def write(self, seconds: float, new_bytes: float, report: Callable[[], None]) -> None:
        """Go on until `seconds` were spent on writing in all, or `new_bytes` are added. Old replies make room."""
        started = time.monotonic() - self.counts["seconds"]
        saved_at = self.counts["seconds"]
        step_seconds = 0.0
        longest_reply = min(_LONGEST_REPLY_SECONDS, max(_ALWAYS_GIVEN_SECONDS, seconds / _LEAST_WRITTEN_SHARE))
        unsaved = list[tuple[Sample, int | None]]()
        for step in itertools.count():
            # Requests join one by one, so that a short run is not spent on prefill alone, and while steps are quick.
            has_time = step_seconds * self._recipe.max_reply_tokens < longest_reply and (step % 2 == 0 or step > 128)
            if not self._running or (has_time and len(self._running) < self.engine.limits.max_num_seqs):
                self._submit()
            self.engine.step()
            now = time.monotonic() - started
            step_seconds = now - self.counts["seconds"]
            self.counts["seconds"] = now
            oldest = math.inf if (over := now >= seconds) else now - _LONGEST_REPLY_SECONDS
            for sample in self._samples([r for r, begun in self._begun.items() if r.finish_reason or begun < oldest]):
                unsaved.append(sample)
                if sum(len(each.tokens) for each, _ in unsaved) * self.token_bytes >= min(SHARD_BYTES, new_bytes):
                    new_bytes -= self._save(unsaved)
                    saved_at = now
            if over or new_bytes <= 0 or now > saved_at + _SAVE_SECONDS:
                new_bytes -= self._save(unsaved)
                saved_at = now
            report()
            if over or new_bytes <= 0:
                return

    def _all_requests(self) -> Iterator[tuple[Question, int, int | None]]:
        """Each usable prompt, with the number of times that it was asked before, and its number if it is held out."""
        numbers = (number for number in range(len(self._pool.held_out)) if number not in self._held_out_done)
        for turn in itertools.count():
            number = next(numbers, None) if turn % _HELD_OUT_EVERY == 1 and self._held_out_room > 0 else None
            if number is not None and (question := self.questions.of(self._pool.held_out[number], number)):
                yield question, 0, number
            question = None
            while not question:  # within one turn, or a held-out prompt could come first and take all the time
                repeats, index = divmod(int(self.counts["requests"]), len(self._pool.learned))
                self.counts["requests"] += 1
                question = self.questions.of(self._pool.learned[index], index + repeats)
            yield question, repeats, None

    def _submit(self) -> None:
        question, repeats, number = next(self._requests)
        seed = int(self.counts["requests"])
        reply = self.engine.submit(
            *question.submission(seed=seed, is_repeat=repeats > 0, is_held_out=number is not None)
        )
        self._running[reply] = number
        self._begun[reply] = self.counts["seconds"]
        if number is not None:
            self._held_out_room -= reply.request.max_length * self.token_bytes

    def _samples(self, replies: Sequence[Reply]) -> Iterator[tuple[Sample, int | None]]:
        """An unfinished reply counts as it is. A loop is easy to draft and teaches little, so it is cut off."""
        for reply in replies:
            request = reply.request
            number = self._running.pop(reply)
            del self._begun[reply]
            self.engine.release(reply)
            tokens = request.tokens[: request.num_prompt_tokens] + reply.token_ids[: loop_start(reply.token_ids)]
            states = self._recorder.take(request.id)[: len(tokens) - 1]
            sample = Sample(request.num_prompt_tokens, torch.tensor(tokens), states.__getitem__)
            if sample.anchors:
                yield sample, number

    def _save(self, samples: list[tuple[Sample, int | None]]) -> int:
        """Empties the list, and returns the bytes of its states."""
        if held_out := [(sample, number) for sample, number in samples if number is not None]:
            self._held_out_done += [number for _, number in held_out]
            self.held_out.add([sample for sample, _ in held_out], {"numbers": self._held_out_done})
        if learned := [sample for sample, number in samples if number is None]:
            self.counts["replies"] += len(learned)
            self.counts["reply_tokens"] += sum(len(sample.anchors) + 1 for sample in learned)
            self.learned.add(learned, self.counts)
            self.learned.keep_newest(self._disk_bytes - self.held_out.num_bytes)
        num_tokens = sum(len(sample.tokens) for sample, _ in samples)
        samples.clear()
        return num_tokens * self.token_bytes
