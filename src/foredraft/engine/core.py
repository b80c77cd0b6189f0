"""The one loop: schedule, propose, one target pass, verify, commit."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.batch import Batch
from foredraft.core.errors import OptionError, PromptError, RankError
from foredraft.core.positions import TEXT_ONLY, Timeline
from foredraft.core.request import SamplingParams
from foredraft.core.sequence import ONE_JOB, Request, Share
from foredraft.drafters.protocol import Drafter
from foredraft.engine.drafting import Drafting, Proposal
from foredraft.engine.limits import Limits
from foredraft.engine.reply import NO_EXTRAS, Extras, Reply
from foredraft.engine.request_memory import RequestMemory
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.step import Outcome, Part, Rows, Schedule, TargetPass, Witness, lay_out, select
from foredraft.engine.stopwatch import Stopwatch
from foredraft.engine.text import ReplyText
from foredraft.ops.device import HOST
from foredraft.ops.protocol import Floats
from foredraft.sampling.draw import Rules
from foredraft.sampling.logprobs import logprobs_of
from foredraft.sampling.readback import read_back
from foredraft.sampling.sampler import Sampler
from foredraft.sampling.verify import Walk, verify
from foredraft.target.decoder import Target, TargetOutput

_NO_LOGITS = np.empty((0, 0), dtype=np.float32)
_SCORED_ROWS = 48  # at a time, as a prompt's logits all at once would take hundreds of MB


class Engine:
    def __init__(
        self, target: Target, tokenizer: Tokenizer, drafters: Sequence[Drafter], limits: Limits, *, coupled: bool = True
    ) -> None:
        self.target = target
        self.tokenizer = tokenizer
        self.limits = limits
        self.clock: Callable[[], float] = time.perf_counter  # times the replies, and the passes for their pace
        self.sampler = Sampler(target.ops, target.spec.vocab_size, coupled=coupled)
        self.cache = target.new_cache(limits.num_pages, limits.max_num_seqs, limits.num_frames(target.cache_shape))
        self.drafters = drafters
        self.drafting = self._new_drafting(drafters)
        self.witness: Witness | None = None
        self.stopwatch = Stopwatch()
        self._memory = RequestMemory(self.cache, self.drafting, limits)
        self.scheduler = Scheduler(
            self._memory.pages, limits.max_num_seqs, limits.max_rows, self._memory.restore, self._memory.forget
        )
        self._replies: dict[int, Reply] = {}  # the unfinished ones, by request id
        self._ids = itertools.count()

    def swap_drafters(self, drafters: Sequence[Drafter]) -> None:
        """Between two steps, for an engine that has drafters. No reply changes.

        New drafters have seen nothing, so the running requests are read again, and the prefix cache starts anew.
        """
        drafting = self._new_drafting(drafters)
        self.scheduler.preempt_all()
        self._memory.begin_with(drafting)
        self.drafters = drafters
        self.drafting = drafting

    def swap_weights(self, index: int, drafter: Drafter) -> None:
        """Between two steps, for a drafter with the taps and the cache of the one at that index. No reply changes.

        Nothing is read again: the entries that the old weights left can only make a guess a little worse.
        """
        follower = self.drafting.followers[index]
        follower.drafter = drafter
        follower.cache.replay = self.target.ops.replay()  # a recording would keep the old weights alive
        self.drafters = [each.drafter for each in self.drafting.followers]

    def learning_salt_of(self, request_id: int) -> bytes | None:
        """None once the request has left."""
        reply = self._replies.get(request_id)
        return reply.request.learning_salt if reply else None

    def _new_drafting(self, drafters: Sequence[Drafter]) -> Drafting:
        limits = self.limits
        ops = self.target.ops
        caches = [
            ModelCache(ops, shape, limits.num_pages, limits.max_num_seqs, num_frames=limits.num_frames(shape))
            for shape in (each.cache_shape for each in drafters)
        ]
        return Drafting(drafters, caches, self.sampler, limits, self.target)

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        """As `submit` takes them: with the model's own values in the fields that were left out."""
        return params.with_defaults(self.tokenizer.sampling_defaults)

    def check_params(self, params: SamplingParams) -> None:
        for option, tokens in (("stop_token_ids", params.stop_token_ids), ("logit_bias", params.logit_bias or ())):
            try:
                self.check_token_ids(tokens)
            except PromptError as error:
                raise OptionError(f"in {option}, {error}") from None

    def check_token_ids(self, tokens: Iterable[int]) -> None:
        vocab_size = self.target.spec.vocab_size
        if outside := [token for token in tokens if not 0 <= token < vocab_size]:
            raise PromptError(f"the token id {outside[0]} is outside the model's vocabulary, 0 to {vocab_size - 1}")

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        timeline: Timeline = TEXT_ONLY,
        extras: Extras = NO_EXTRAS,
        *,
        cache_salt: bytes = b"",
        share: Share = ONE_JOB,
    ) -> Reply:
        """Queue a prompt. Its reply grows as `step` is called."""
        self.check_params(params)
        params = self.with_defaults(params)
        self.limits.check_prompt_length(len(prompt))
        max_length = self.limits.max_length(len(prompt), params)
        speculate = params.speculate and bool(self.drafters)
        draft_tokens = self.drafting.max_draft_tokens(speculate, bool(extras.prediction))
        request = Request(next(self._ids), list(prompt), len(prompt), max_length, speculate, draft_tokens, timeline)
        request.cache_salt = cache_salt
        # Without a prefix cache no request owes anything to an earlier one, which is what a benchmark relies on.
        request.learning_salt = cache_salt if self.limits.prefix_cache_bytes else secrets.token_bytes()
        request.share = share
        request.drafts_vary = self.limits.planned and draft_tokens > 0
        request.reuses_prefix = not extras.prompt_logprobs  # the cache keeps no logits
        end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else self.tokenizer.end_tokens)}
        end_tokens |= {id for text, id in self.tokenizer.special_tokens.items() if text in params.stop_strings}
        decode = partial(self.tokenizer.decode, shown=extras.shown_tokens)
        text = ReplyText(decode, prompt, params.stop_strings, extras.thinking, extras.thought)
        reply = Reply(request, text, Rules(params, len(prompt), end_tokens, extras.guide), extras)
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
        if self._replies.pop(reply.request.id, None):
            with suppress(RankError):  # nothing is left to free, and the next step says so
                self.scheduler.remove(reply.request)
            if self.witness:
                self.witness.release(reply)

    def step(self) -> list[Reply]:
        """Run one pass, and return the replies that it finished."""
        return self.target.ops.in_team(self._step)

    def _step(self) -> list[Reply]:
        schedule = self._schedule()
        if not schedule.parts:
            return []
        repeatable = not self._memory.is_recurrent  # a pass moves recurrent states
        try:
            proposal = self._propose(schedule)
            target_pass = self._run_target(schedule, proposal)
            repeatable = False
            outcomes = self._verify(proposal, target_pass)
            self._commit(schedule, proposal, target_pass, outcomes)
        except BaseException:  # such as Ctrl-C: a half-committed request cannot go on
            self._drop_spoiled(schedule, repeatable)
            raise
        return self._finish(schedule, target_pass.batch)

    def _schedule(self) -> Schedule:
        self.stopwatch.start()
        started_at = self.clock()
        parts = []
        for work in self.scheduler.schedule(trees=not self.drafting.rests):
            reply = self._replies[work.request.id]
            if reply.started_at is None:
                reply.started_at = self.clock()
                reply.cached_tokens = work.request.num_cached
            parts.append(Part(work, reply, work.request.prefilling))
        is_decoding = not any(part.is_prefill for part in parts)
        return Schedule(parts, is_decoding, started_at, self.target.ops.num_first_runs)

    def _propose(self, schedule: Schedule) -> Proposal:
        self.stopwatch.lap("python")
        self.drafting.others_wait = bool(self.scheduler.backlog.num_waiting)
        proposal = self.drafting.propose(schedule.parts)
        self.stopwatch.lap("draft")
        return proposal

    def _run_target(self, schedule: Schedule, proposal: Proposal) -> TargetPass:
        requests, walked_rows = lay_out(schedule.parts, proposal.drafts)
        batch = Batch.of([rows.span for rows in requests])
        walks = [rows.walk for rows in requests if rows.walk]
        self.stopwatch.lap("python")
        output = self.target.forward(batch, self.cache, self.drafting.taps(schedule.parts), bool(walks))
        logits = self._read(output, walked_rows, walks) if walks else _NO_LOGITS
        self.stopwatch.lap("target")
        return TargetPass(batch, requests, walks, logits, output.hidden, output.features)

    def _verify(self, proposal: Proposal, target_pass: TargetPass) -> list[Outcome]:
        """Walk the drafts, and extend the replies."""
        verify(self.sampler, target_pass.logits, target_pass.walks)
        self.stopwatch.lap("sampling")
        self.drafting.teach(proposal, target_pass)
        self.stopwatch.lap("draft")
        for rows in target_pass.requests:
            if rows.reply.extras.prompt_logprobs:
                self._score_prompt(rows.reply, target_pass.hidden[rows.start : rows.start + rows.span.num_certain])
        return [self._extend(rows, target_pass.logits) for rows in target_pass.requests]

    def _commit(
        self, schedule: Schedule, proposal: Proposal, target_pass: TargetPass, outcomes: Sequence[Outcome]
    ) -> None:
        """Every kind of state takes in the accepted paths: the target's cache, the drafters, the planner, the pages."""
        if self.witness:
            self.witness.see(target_pass, outcomes, self.drafting.taps(schedule.parts))
        self.cache.commit(target_pass.batch.spans, [outcome.path for outcome in outcomes])
        self.stopwatch.lap("python")
        # A CPU's recordings tell how long they took, and the drafting's clock leaves that out.
        timed = self.target.ops.device == HOST or self._is_timed(schedule)
        times = self.drafting.time_pass(proposal) if timed else None
        self.drafting.observe(proposal, outcomes, target_pass.features)
        self.drafting.learn(proposal, target_pass.requests, times)
        self.stopwatch.lap("draft")
        for part in schedule.parts:
            self._memory.settle(part.work.request)

    def _drop_spoiled(self, schedule: Schedule, repeatable: bool) -> None:
        for part in schedule.parts:
            if not repeatable or self.drafting.is_torn(part.work.request.id):
                self.release(part.reply)

    def _finish(self, schedule: Schedule, batch: Batch) -> list[Reply]:
        finished = [part.reply for part in schedule.parts if part.reply.finish_reason]
        for reply in finished:
            self.release(reply)
        if self._is_timed(schedule):
            spans = zip(batch.spans, schedule.parts, strict=True)
            sizes = ((len(span.tokens), span.num_cached, part.is_prefill) for span, part in spans)
            self.scheduler.pace.record(sizes, self.clock() - schedule.started_at)
        num_decoded = len(batch.tokens) if schedule.is_decoding else None
        self.stopwatch.stop(num_decoded, sum(span.num_cached for span in batch.spans))
        return finished

    def _is_timed(self, schedule: Schedule) -> bool:
        """A step in which the backend compiled or recorded a pass says nothing about the time of later ones."""
        return self.target.ops.num_first_runs == schedule.num_first_runs

    def _read(self, output: TargetOutput, rows: Sequence[int], walks: Sequence[Walk]) -> Floats:
        on_device = self.target.device_logits(select(output.hidden, rows)) if output.logits is None else output.logits
        logits, peak = read_back(on_device, walks, self.target.ops.device_race, coupled=self.sampler.coupled)
        self.target.check_peak(peak)
        return logits

    def _score_prompt(self, reply: Reply, hidden: Tensor) -> None:
        request = reply.request
        scored = reply.prompt_logprobs
        unscored = hidden[len(scored) - request.num_cached : max(0, request.num_prompt_tokens - 1 - request.num_cached)]
        for rows in unscored.split(_SCORED_ROWS) if len(unscored) else ():
            for logits in self.target.logits(rows).numpy():
                scored.append(logprobs_of(logits, request.tokens[len(scored) + 1], reply.extras.num_logprobs or 0))

    def _extend(self, rows: Rows, logits: Floats) -> Outcome:
        reply = rows.reply
        num_certain = rows.span.num_certain
        path = list(range(num_certain))
        if walk := rows.walk:
            num_kept = reply.extend(walk.tokens, walk.draft, walk.nodes, self.clock())
            path += [num_certain + node for node in walk.nodes[: num_kept - 1]]
            if (count := reply.extras.num_logprobs) is not None:
                kept = zip(walk.rows, walk.tokens[:num_kept], strict=False)
                reply.logprobs += [logprobs_of(logits[row], token, count) for row, token in kept]
        reply.request.num_cached += len(path)
        return Outcome(rows, path)
