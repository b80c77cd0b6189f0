"""Copies the states that serving computes anyway, for the salt that sends the most requests."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from foredraft.adapt.samples import STORED_DTYPE
from foredraft.adapt.traffic import Served, Traffic, most_rows
from foredraft.core.batch import PAGE_SIZE
from foredraft.core.repetition import loop_start
from foredraft.engine.reply import Reply
from foredraft.engine.step import Outcome, Rows, TargetPass, select
from foredraft.ops.device import HOST

_MOST_ROWS = 1536  # of a request: up to a third are its prompt's last, and the rest its reply's first
_MOST_PASS_ROWS = 128  # that wait to be copied together, since a copy in every step would cost a small model 1%
_MOST_AT_ONCE = 4  # requests; a busier server has text to spare
_COUNTED_REQUESTS = 256
_LEAD = 2  # times the requests of the salt that is learned from, which another needs to take its place
_FEWEST_REPLY_TOKENS = 8


@dataclass
class _Record:
    """The states of a request's rows from `start` to `end`."""

    start: int
    end: int
    parts: list[Tensor] = field(default_factory=list)
    passes: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # features and output, not yet in `parts`
    num_pass_rows: int = 0
    rows: list[int] = field(default_factory=list)  # its own, counted through those passes


class Capture:
    def __init__(self, taps: Sequence[int], hidden_size: int) -> None:
        self.traffic: Traffic | None = None
        self._taps = list(taps)
        self._pass_taps: Sequence[int] = ()
        self._most_rows = min(_MOST_ROWS, most_rows((len(taps) + 1) * hidden_size * STORED_DTYPE.itemsize))
        self._salts: deque[bytes] = deque(maxlen=_COUNTED_REQUESTS)
        self._records: dict[int, _Record | None] = {}  # by request; None for one that is left out

    def see(self, target_pass: TargetPass, outcomes: Sequence[Outcome], taps: Sequence[int]) -> None:
        if (features := target_pass.features) is None:  # no request speculates
            return
        self._pass_taps = taps
        for outcome in outcomes:
            rows = outcome.rows
            id = rows.span.request_id
            if id not in self._records:
                self._records[id] = self._begin(rows)
            record = self._records[id]
            if not record or (first := record.end - rows.span.num_cached) < 0:  # it was preempted, and has skipped rows
                continue
            if path := outcome.path[first : record.start + self._most_rows - rows.span.num_cached]:
                record.passes.append((features, target_pass.hidden))
                record.rows += [record.num_pass_rows + rows.start + row for row in path]
                record.num_pass_rows += len(target_pass.batch.tokens)
                record.end += len(path)
                if record.num_pass_rows >= _MOST_PASS_ROWS or not features.is_cpu:  # a GPU has no memory to spare
                    self._copy(record)

    def release(self, reply: Reply) -> None:
        """A reply that was broken off counts as it is. A loop teaches little, so it is cut off."""
        request = reply.request
        record = self._records.pop(request.id, None)
        if not (record and self.traffic):
            return
        written = request.tokens[request.num_prompt_tokens : record.end + 1]
        written = written[: loop_start(written)]
        if len(written) < _FEWEST_REPLY_TOKENS:
            return
        tokens = request.tokens[record.start : request.num_prompt_tokens] + written
        self._copy(record)
        states = torch.cat(record.parts)
        if len(states) >= len(tokens):
            states = states[: len(tokens) - 1].clone()
        ends = ((key, (place + 1) * PAGE_SIZE - record.start) for place, key in enumerate(request.page_keys))
        page_ends = {key: end for key, end in ends if 0 < end <= len(states)}
        prompt_hash = hash(tuple(request.tokens[: request.num_prompt_tokens]))
        self.traffic.add(Served(prompt_hash, len(tokens) - len(written), torch.tensor(tokens), states, page_ends))

    def _begin(self, rows: Rows) -> _Record | None:
        request = rows.reply.request
        if not request.speculate:
            return None
        traffic = self._count(request.learning_salt)
        if traffic.salt != request.learning_salt or sum(map(bool, self._records.values())) >= _MOST_AT_ONCE:
            return None
        if request.num_prompt_tokens <= rows.span.num_cached:  # it began before the capture did
            return None
        start = max(0, request.num_prompt_tokens - self._most_rows // 3)
        hit = rows.span.num_cached
        if hit <= start:
            return _Record(start, start)
        is_hit = hit == rows.reply.cached_tokens
        known = traffic.states_before(request.page_keys[hit // PAGE_SIZE - 1]) if is_hit else None
        if known is None:  # the drafter then learns with a shorter context than it is served with
            return _Record(hit, hit)
        known = known[start - hit :].clone()
        return _Record(hit - len(known), hit, [known])

    def _count(self, salt: bytes) -> Traffic:
        salts = self._salts
        salts.append(salt)
        if not self.traffic or salts.count(salt) > _LEAD * salts.count(self.traffic.salt):
            self.traffic = Traffic(salt)
            self._records.update(dict.fromkeys(self._records))
        return self.traffic

    def _copy(self, record: _Record) -> None:
        if not record.passes:
            return
        features, hidden = (select(torch.cat(each), record.rows) for each in zip(*record.passes, strict=True))
        if (taps := self._pass_taps) != self._taps:
            features = features.unflatten(1, (len(taps), -1))[:, [taps.index(tap) for tap in self._taps]].flatten(1)
        record.parts.append(torch.cat([features, hidden], dim=1).to(HOST, STORED_DTYPE))
        record.passes, record.rows, record.num_pass_rows = [], [], 0
