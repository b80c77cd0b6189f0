"""Measures drafters by replay: the target answers built-in prompts once, and any drafter can then be tried on that."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from foredraft.batch import Batch, Span, chain_parents, num_matching, pages_for
from foredraft.cache.model import ModelCache
from foredraft.conversation import Dialogue
from foredraft.drafters.protocol import Drafter, DraftQuery
from foredraft.drafters.recorder import Recorder
from foredraft.engine.core import Engine
from foredraft.engine.limits import Limits
from foredraft.engine.prompts import encode_raw
from foredraft.errors import CheckpointError, OptionError, PromptError
from foredraft.loops import loop_start
from foredraft.models.target import Target
from foredraft.models.tokenizer import Tokenizer
from foredraft.ops.device import put
from foredraft.request import SamplingParams
from foredraft.sampling.draw import Rules
from foredraft.sampling.sampler import Sampler

PROMPTS = (Path(__file__).parent / "probe_prompts.txt").read_text(encoding="utf-8").splitlines()

_GREEDY = SamplingParams(temperature=0)
_MIN_CONTEXT = 32


@dataclass(frozen=True)
class _Transcript:
    tokens: list[int]
    num_prompt_tokens: int
    states: Tensor  # [tokens read, taps, hidden_size]


@dataclass(frozen=True)
class Acceptance:
    """For each reply and each of its tokens as the anchor: how many drafted tokens were right, or None for no draft."""

    counts: list[list[int | None]]

    @property
    def accept_length(self) -> float:
        """As the engine would get it, on the steps that carry a draft."""
        gains = []
        for counts in self.counts:
            anchor = 0
            while anchor < len(counts):
                gain = min(1 + (counts[anchor] or 0), len(counts) - anchor)
                gains += [] if counts[anchor] is None else [gain]
                anchor += gain
        return sum(gains) / len(gains) if gains else 1.0

    @property
    def totals(self) -> list[int]:
        """Right tokens in each reply, over all anchors. It is the steadier figure for comparing two drafters."""
        return [sum(count or 0 for count in counts) for counts in self.counts]

    @property
    def num_anchors(self) -> int:
        return sum(map(len, self.counts))


class Probe:
    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        limits: Limits,
        taps: Sequence[int],
        num_prompts: int,
        max_tokens: int,
    ) -> None:
        """`taps` must hold those of every drafter to be measured."""
        if limits.max_model_len < _MIN_CONTEXT:
            raise OptionError(
                f"measuring a drafter takes a context of {_MIN_CONTEXT} tokens, and there is room for "
                f"{limits.max_model_len}; raise --max-model-len or --kv-cache-memory-bytes"
            )
        self._target = target
        self._taps = sorted({0, *taps})
        recorder = Recorder(self._taps, torch.float32)
        engine = Engine(
            target, tokenizer, [recorder], replace(limits, draft_tokens=0, planned=False, prefix_cache_bytes=0)
        )
        prompts = [
            encode_raw(engine, _encode(tokenizer, text)[-(limits.max_model_len // 2) :]).tokens
            for text in PROMPTS[:num_prompts]
        ]
        params = replace(_GREEDY, max_tokens=max_tokens, min_tokens=max_tokens // 4)
        replies = [engine.submit(prompt, params) for prompt in prompts]
        while not engine.scheduler.idle:
            engine.step()
        self._transcripts = [
            _Transcript(
                prompt + reply.token_ids[: loop_start(reply.token_ids)],
                len(prompt),
                recorder.take(reply.request.id).unflatten(1, (len(self._taps), -1)),
            )
            for prompt, reply in zip(prompts, replies, strict=True)
        ]

    def measure(self, drafter: Drafter, draft_tokens: int) -> Acceptance:
        transcripts, columns = self._transcripts, [self._taps.index(tap) for tap in drafter.taps]
        sizes = [pages_for(len(transcript.tokens) + draft_tokens) for transcript in transcripts]
        pages = [list(range(end - size, end)) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
        cache = ModelCache(self._target.ops, drafter.cache_shape, sum(sizes), len(sizes))
        sampler, rules = Sampler(self._target.ops, self._target.spec.vocab_size, coupled=True), Rules(_GREEDY, 0)
        counts: list[list[int | None]] = [[] for _ in transcripts]
        for step in range(max(len(each.tokens) - each.num_prompt_tokens - 1 for each in transcripts)):
            spans, states, queries = [], [], []
            for id, each in enumerate(transcripts):
                if (anchor := each.num_prompt_tokens + step) < len(each.tokens) - 1:
                    first = anchor - 1 if step else 0
                    spans.append(Span(id, each.tokens[first:anchor], chain_parents(anchor - first), first, pages[id]))
                    states.append(each.states[first:anchor, columns].flatten(1))
                    queries.append(DraftQuery(id, each.tokens[: anchor + 1], pages[id], draft_tokens, rules))
            drafter.observe(
                Batch.of(spans), put(torch.cat(states), self._target.ops.device) if columns else None, cache
            )
            for query, draft in zip(queries, drafter.propose(queries, cache, sampler), strict=True):
                num_right = num_matching(draft.tokens, transcripts[query.request_id].tokens[len(query.tokens) :])
                counts[query.request_id].append(num_right if draft.tokens else None)
        for id in range(len(transcripts)):
            drafter.release(id)
        return Acceptance(counts)


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        return tokenizer.encode(tokenizer.render(Dialogue.of([{"role": "user", "content": text}])), templated=True)
    except (CheckpointError, PromptError):  # it has no chat template, or one that wants more than a user's turn
        return tokenizer.encode(f"Question: {text}\nAnswer:")
