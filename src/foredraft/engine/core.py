"""The one loop: schedule, propose, one target pass, verify, commit."""

import itertools
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from foredraft.batch import CONTEXT, Batch, Draft, Span, chain_parents
from foredraft.cache.kv import NO_CACHE, KVCache
from foredraft.drafters.protocol import Drafter, DraftQuery
from foredraft.engine.limits import Limits
from foredraft.engine.reply import Reply
from foredraft.engine.scheduler import Scheduler, Work
from foredraft.engine.text import ReplyText
from foredraft.errors import OptionError
from foredraft.models.target import Target
from foredraft.models.tokenizer import Tokenizer
from foredraft.request import Request, SamplingParams, require_greedy
from foredraft.sampling.verify import accepted_path

_NO_DRAFT = Draft()


class Engine:
    def __init__(self, target: Target, tokenizer: Tokenizer, drafter: Drafter | None, limits: Limits) -> None:
        self.target = target
        self.tokenizer = tokenizer
        self.drafter = drafter
        self.limits = limits
        self.clock: Callable[[], float] = time.perf_counter  # times the replies
        self.scheduler = Scheduler(limits.num_pages, limits.max_num_seqs, limits.max_rows, limits.draft_tokens)
        self._cache = KVCache(target.ops, target.cache_shape, limits.num_pages)
        self._draft_cache = KVCache(target.ops, drafter.cache_shape if drafter else NO_CACHE, limits.num_pages)
        self._replies: dict[int, Reply] = {}  # the unfinished ones, by request id
        self._ids = itertools.count()

    def check_params(self, params: SamplingParams) -> None:
        require_greedy(params)
        if outside := [token for token in params.stop_token_ids if not 0 <= token < self.target.spec.vocab_size]:
            raise OptionError(f"stop_token_ids has {outside[0]}, which is outside the model's vocabulary")

    def submit(self, prompt: Sequence[int], params: SamplingParams) -> Reply:
        """Queue a prompt. Its reply grows as `step` is called."""
        self.check_params(params)
        self.limits.check_prompt_length(len(prompt))
        max_length = self.limits.max_length(len(prompt), params)
        speculate = params.speculate and self.drafter is not None
        request = Request(next(self._ids), list(prompt), len(prompt), max_length, speculate)
        end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else self.tokenizer.end_tokens)}
        end_tokens |= {id for text, id in self.tokenizer.special_tokens.items() if text in params.stop_strings}
        reply = Reply(request, ReplyText(self.tokenizer.decode, prompt, params.stop_strings), end_tokens)
        self.scheduler.add(request)
        self._replies[request.id] = reply
        return reply

    def is_running(self, reply: Reply) -> bool:
        return reply.request.id in self._replies

    def release(self, reply: Reply) -> None:
        """Drop a request, finished or not, and free what it holds."""
        if self._replies.pop(reply.request.id, None) is None:
            return
        self._cache.discard(reply.request.pages)
        self._draft_cache.discard(reply.request.pages)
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
        drafts = self._propose(scheduled)
        batch = Batch.of(map(_span, scheduled, drafts))
        observed = self.drafter is not None and any(work.request.speculate for work in scheduled)
        output = self.target.forward(batch, self._cache, self.drafter.taps if self.drafter and observed else ())
        choices = self._choose(scheduled, batch, output.hidden)
        try:
            paths = list(map(self._commit, replies, batch.spans, drafts, choices))
            if observed:
                self._observe(scheduled, batch, paths, output.features)
        except BaseException:  # such as Ctrl-C: a half-committed request cannot go on
            for reply in replies:
                self.release(reply)
            raise
        finished = [reply for reply in replies if reply.finish_reason]
        for reply in finished:
            self.release(reply)
        return finished

    def _propose(self, scheduled: Sequence[Work]) -> list[Draft]:
        queries = [
            DraftQuery(work.request.id, work.request.tokens, work.request.pages, work.max_draft_tokens)
            for work in scheduled
            if work.max_draft_tokens
        ]
        drafts = iter(self.drafter.propose(queries, self._draft_cache) if self.drafter and queries else ())
        return [next(drafts) if work.max_draft_tokens else _NO_DRAFT for work in scheduled]

    def _choose(self, scheduled: Sequence[Work], batch: Batch, hidden: Tensor) -> list[list[int]]:
        """The target's next token after each request's anchor and draft nodes; nothing for an unfinished prefill."""
        wanted = [
            range(start + work.num_tokens - 1, end)
            if work.request.num_cached + work.num_tokens == len(work.request.tokens)
            else range(0)
            for work, (start, end) in zip(scheduled, itertools.pairwise(batch.row_starts), strict=True)
        ]
        rows = [row for request_rows in wanted for row in request_rows]
        tokens = iter(self.target.best_tokens(_select(hidden, rows)) if rows else ())
        return [list(itertools.islice(tokens, len(request_rows))) for request_rows in wanted]

    def _commit(self, reply: Reply, span: Span, draft: Draft, choices: Sequence[int]) -> list[int]:
        """Extend the reply, and keep the rows that its tokens follow from. Returns those rows of the span."""
        num_tokens = len(span.tokens) - len(draft.tokens)
        path = list(range(num_tokens))
        if choices:
            accepted = accepted_path(draft, choices)
            num_kept = reply.extend([choices[row] for row in accepted], draft.depth, self.clock())
            path += [num_tokens - 1 + row for row in accepted[1:num_kept]]
        self._cache.commit(span, path)
        reply.request.num_cached += len(path)
        return path

    def _observe(
        self, scheduled: Sequence[Work], batch: Batch, paths: Sequence[Sequence[int]], features: Tensor | None
    ) -> None:
        spans, rows = [], []
        for work, span, start, path in zip(scheduled, batch.spans, batch.row_starts[:-1], paths, strict=True):
            if work.request.speculate:
                tokens, parents = [span.tokens[row] for row in path], chain_parents(len(path))
                spans.append(Span(span.request_id, tokens, parents, span.num_cached, span.first_position, span.pages))
                rows += [start + row for row in path]
        if self.drafter:
            self.drafter.observe(
                Batch.of(spans), None if features is None else _select(features, rows), self._draft_cache
            )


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
        first_position=request.num_cached,
        pages=request.pages,
    )


def _select(tensor: Tensor, ascending_rows: list[int]) -> Tensor:
    if ascending_rows[-1] == len(ascending_rows) - 1:  # a slice spares the usual decoding step a copy
        return tensor[: len(ascending_rows)]
    return tensor[ascending_rows]
