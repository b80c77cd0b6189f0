"""What one stage of `Engine.step` hands to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from foredraft.core.batch import CONTEXT, Batch, Draft, Span, chain_parents
from foredraft.engine.planning.candidates import NO_DRAFT
from foredraft.engine.reply import Reply
from foredraft.engine.scheduler import Work
from foredraft.ops.protocol import Floats
from foredraft.sampling.verify import Walk


@dataclass(frozen=True, slots=True)
class Part:
    """A request's part in a step."""

    work: Work
    reply: Reply
    is_prefill: bool


@dataclass(frozen=True, slots=True)
class Schedule:
    parts: list[Part]
    is_decoding: bool  # whether no part is a prefill
    started_at: float
    num_first_runs: int  # the backend's, before the step


@dataclass(frozen=True, slots=True)
class Rows:
    """A request's rows in the target's pass."""

    reply: Reply
    span: Span
    start: int  # in the batch
    walk: Walk | None  # unless the pass stops short of its newest token


@dataclass(frozen=True, slots=True)
class TargetPass:
    batch: Batch
    requests: list[Rows]
    walks: list[Walk]
    logits: Floats  # of the rows that the walks may visit
    hidden: Tensor  # [rows, hidden_size]
    features: Tensor | None  # [rows, taps * hidden_size]


@dataclass(frozen=True, slots=True)
class Outcome:
    rows: Rows
    path: list[int]  # the rows of its span that its tokens follow from, which are to be committed


class Witness(Protocol):
    """It may look at the states that serving computes anyway, and changes nothing."""

    def see(self, target_pass: TargetPass, outcomes: Sequence[Outcome], taps: Sequence[int]) -> None:
        """`taps` are those of the pass's features."""

    def release(self, reply: Reply) -> None:
        """Its request has left, finished or not."""


def lay_out(parts: Sequence[Part], drafts: Mapping[int, Draft]) -> tuple[list[Rows], list[int]]:
    """Each request's rows, and the rows of the batch that need logits. `drafts` are by request id."""
    requests: list[Rows] = []
    walked: list[int] = []
    start = 0
    for part in parts:
        reply = part.reply
        request = reply.request
        draft = drafts.get(request.id, NO_DRAFT)
        span = _span(part.work, draft)
        end = start + len(span.tokens)
        walk = None
        if request.num_cached + part.work.num_tokens == len(request.tokens):
            walk = Walk(reply.rules, request.tokens, draft, len(walked), reply.extras.num_logprobs is not None)
            walked += range(end - len(draft.tokens) - 1, end)
        requests.append(Rows(reply, span, start, walk))
        start = end
    return requests, walked


def select(tensor: Tensor, ascending_rows: Sequence[int]) -> Tensor:
    """The usual decoding step wants all rows or a slice of them, and is spared a copy."""
    if len(ascending_rows) == tensor.shape[0]:
        return tensor
    first = ascending_rows[0]
    end = ascending_rows[-1] + 1
    return tensor[first:end] if end - first == len(ascending_rows) else tensor[list(ascending_rows)]


def _span(work: Work, draft: Draft) -> Span:
    """The request's unread tokens as a chain, with the draft hung from the last of them."""
    if len(draft.tokens) > work.max_draft_tokens:
        raise RuntimeError(f"the drafter gave {len(draft.tokens)} tokens where {work.max_draft_tokens} fit")
    request = work.request
    anchor_row = work.num_tokens - 1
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
