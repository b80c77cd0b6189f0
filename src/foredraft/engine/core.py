"""The one loop: schedule, propose, one target pass, verify, commit."""

import itertools
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from foredraft.batch import CONTEXT, Batch, Draft, Span, chain_parents
from foredraft.cache.kv import NO_CACHE
from foredraft.cache.model import ModelCache
from foredraft.drafters.protocol import Drafter, DraftQuery
from foredraft.engine.health import DraftHealth
from foredraft.engine.limits import Limits
from foredraft.engine.reply import Reply
from foredraft.engine.scheduler import Scheduler, Work
from foredraft.engine.text import ReplyText
from foredraft.errors import OptionError
from foredraft.models.target import Target
from foredraft.models.tokenizer import Tokenizer
from foredraft.request import Request, SamplingParams
from foredraft.sampling.draw import Rules
from foredraft.sampling.sampler import Sampler
from foredraft.sampling.verify import Walk, verify
from foredraft.timeline import TEXT_ONLY, Timeline

_NO_DRAFT = Draft()


class Engine:
    def __init__(
        self, target: Target, tokenizer: Tokenizer, drafter: Drafter | None, limits: Limits, *, coupled: bool = True
    ) -> None:
        self.target = target
        self.tokenizer = tokenizer
        self.drafter = drafter
        self.limits = limits
        self.clock: Callable[[], float] = time.perf_counter  # times the replies
        self.scheduler = Scheduler(limits.num_pages, limits.max_num_seqs, limits.max_rows, limits.draft_tokens)
        sizes = limits.num_pages, limits.max_num_seqs
        self.cache = ModelCache(target.ops, target.cache_shape, *sizes)
        self._draft_cache = ModelCache(target.ops, drafter.cache_shape if drafter else NO_CACHE, *sizes)
        self._replies: dict[int, Reply] = {}  # the unfinished ones, by request id
        self.sampler = Sampler(target.ops, target.spec.vocab_size, coupled=coupled)
        self._health = DraftHealth()
        self._ids = itertools.count()

    def check_params(self, params: SamplingParams) -> None:
        for option, tokens in (("stop_token_ids", params.stop_token_ids), ("logit_bias", params.logit_bias or ())):
            if outside := [token for token in tokens if not 0 <= token < self.target.spec.vocab_size]:
                raise OptionError(f"{option} has the token id {outside[0]}, which is outside the model's vocabulary")

    def submit(self, prompt: Sequence[int], params: SamplingParams, timeline: Timeline = TEXT_ONLY) -> Reply:
        """Queue a prompt. Its reply grows as `step` is called."""
        self.check_params(params)
        self.limits.check_prompt_length(len(prompt))
        max_length = self.limits.max_length(len(prompt), params)
        speculate = params.speculate and self.drafter is not None
        request = Request(next(self._ids), list(prompt), len(prompt), max_length, speculate, timeline)
        end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else self.tokenizer.end_tokens)}
        end_tokens |= {id for text, id in self.tokenizer.special_tokens.items() if text in params.stop_strings}
        reply = Reply(
            request,
            ReplyText(self.tokenizer.decode, prompt, params.stop_strings),
            Rules(params, len(prompt), end_tokens),
        )
        self.scheduler.add(request)
        self._replies[request.id] = reply
        return reply

    @property
    def num_requests(self) -> int:
        return len(self._replies)

    def is_running(self, reply: Reply) -> bool:
        return reply.request.id in self._replies

    def release(self, reply: Reply) -> None:
        """Drop a request, finished or not, and free what it holds."""
        if self._replies.pop(reply.request.id, None) is None:
            return
        for cache in (self.cache, self._draft_cache):
            cache.release(reply.request.id, reply.request.pages)
        self.scheduler.remove(reply.request)
        if self.drafter and reply.request.speculate:
            self.drafter.release(reply.request.id)

    def step(self) -> list[Reply]:
        """Run one pass, and return the replies that it finished."""
        scheduled = self.scheduler.schedule()
        if not scheduled:
            return []
        replies = [self._replies[work.request.id] for work in scheduled]
        for reply in replies:
            if reply.started_at is None:
                reply.started_at = self.clock()
        repeatable = not (self.cache.recurrent or self._draft_cache.recurrent)  # a pass moves recurrent states
        try:
            drafts = self._propose(scheduled)
            batch = Batch.of(map(_span, scheduled, drafts))
            observed = self.drafter is not None and any(work.request.speculate for work in scheduled)
            output = self.target.forward(batch, self.cache, self.drafter.taps if self.drafter and observed else ())
            walks = self._verify(scheduled, drafts, batch, output.hidden)
            repeatable = False
            paths = list(map(self._extend, replies, batch.spans, walks))
            self.cache.commit(batch.spans, paths)
            if observed:
                self._observe(scheduled, batch, paths, output.features)
        except BaseException:  # such as Ctrl-C: a half-committed request cannot go on
            for reply in () if repeatable else replies:
                self.release(reply)
            raise
        finished = [reply for reply in replies if reply.finish_reason]
        for reply in finished:
            self.release(reply)
        return finished

    def _propose(self, scheduled: Sequence[Work]) -> list[Draft]:
        queries = [
            DraftQuery(
                work.request.id,
                work.request.tokens,
                work.request.pages,
                work.max_draft_tokens,
                self._replies[work.request.id].rules,
                work.request.timeline,
            )
            for work in scheduled
            if work.max_draft_tokens
        ]
        drafts = iter(
            self.drafter.propose(queries, self._draft_cache, self.sampler) if self.drafter and queries else ()
        )
        return [next(drafts) if work.max_draft_tokens else _NO_DRAFT for work in scheduled]

    def _verify(
        self, scheduled: Sequence[Work], drafts: Sequence[Draft], batch: Batch, hidden: Tensor
    ) -> list[Walk | None]:
        """Each request's finished walk; none for a prefill that has not reached the prompt's end."""
        walks: list[Walk | None] = []
        rows: list[int] = []
        for work, draft, end in zip(scheduled, drafts, batch.row_starts[1:], strict=True):
            request = work.request
            if request.num_cached + work.num_tokens < len(request.tokens):
                walks.append(None)
            else:
                walks.append(Walk(self._replies[request.id].rules, request.tokens, draft, first_row=len(rows)))
                rows += range(end - len(draft.tokens) - 1, end)
        if rows:
            verify(self.sampler, self.target.logits(_select(hidden, rows)).numpy(), [walk for walk in walks if walk])
        return walks

    def _extend(self, reply: Reply, span: Span, walk: Walk | None) -> list[int]:
        """Extend the reply. Returns the span's rows that its tokens follow from."""
        path = list(range(span.num_certain))
        if walk:
            num_kept = reply.extend(walk.tokens, walk.draft.depth, self.clock())
            path += [span.num_certain + node for node in walk.nodes[: num_kept - 1]]
            if walk.draft.tokens:
                self._health.record(len(walk.tokens), reply.rules.params.temperature)
        reply.request.num_cached += len(path)
        return path

    def _observe(
        self, scheduled: Sequence[Work], batch: Batch, paths: Sequence[Sequence[int]], features: Tensor | None
    ) -> None:
        spans, rows = [], []
        for work, span, start, path in zip(scheduled, batch.spans, batch.row_starts[:-1], paths, strict=True):
            if work.request.speculate:
                tokens, parents = [span.tokens[row] for row in path], chain_parents(len(path))
                spans.append(Span(span.request_id, tokens, parents, span.num_cached, span.pages, span.timeline))
                rows += [start + row for row in path]
        if self.drafter:
            self.drafter.observe(
                Batch.of(spans), None if features is None else _select(features, rows), self._draft_cache
            )
        for span in spans:
            ends = span.num_cached, span.num_cached + len(span.tokens)
            self._draft_cache.kv.discard(span.pages[slice(*map(self._draft_cache.kv.shape.num_stale_pages, ends))])


def _span(work: Work, draft: Draft) -> Span:
    """The request's unread tokens as a chain, with the draft hung from the last of them."""
    request, anchor_row = work.request, work.num_tokens - 1
    if len(draft.tokens) > work.max_draft_tokens:
        raise RuntimeError(f"the drafter gave {len(draft.tokens)} tokens where {work.max_draft_tokens} fit")
    draft_parents = [anchor_row if parent == CONTEXT else anchor_row + 1 + parent for parent in draft.parents]
    return Span(
        request_id=request.id,
        tokens=[*request.tokens[request.num_cached : request.num_cached + work.num_tokens], *draft.tokens],
        parents=[*chain_parents(work.num_tokens), *draft_parents],
        num_cached=request.num_cached,
        pages=request.pages,
        timeline=request.timeline,
        num_tentative=len(draft.tokens),
    )


def _select(tensor: Tensor, ascending_rows: list[int]) -> Tensor:
    if ascending_rows[-1] == len(ascending_rows) - 1:  # a slice spares the usual decoding step a copy
        return tensor[: len(ascending_rows)]
    return tensor[ascending_rows]
