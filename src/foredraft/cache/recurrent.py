"""The states of Gated DeltaNet layers: one for each request, however long its drafts are.

A pass absorbs its certain rows into the state at once. Of its tentative rows it keeps only the inputs, which are
far smaller than a state, and `commit` runs the accepted ones again.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.batch import CONTEXT, Batch, chain_parents
from foredraft.cache.pages import PagePool
from foredraft.memory import Region
from foredraft.ops.protocol import DeltaRule, DeltaShape, Ops, Scan


@dataclass(frozen=True)
class RecurrentShape:
    num_layers: int
    layer: DeltaShape

    @property
    def seat_bytes(self) -> int:
        """What one request's states take."""
        return self.num_layers * (math.prod(self.layer.state) + math.prod(self.layer.history)) * torch.float32.itemsize


class RecurrentStates:
    def __init__(self, ops: Ops, shape: RecurrentShape, num_seats: int) -> None:
        self._ops = ops
        self._region = Region(shape.seat_bytes * num_seats)
        numbers, blocks = self._region.bytes.view(torch.float32), (shape.num_layers, num_seats)
        split = math.prod((*blocks, *shape.layer.state))
        self._states = list(numbers[:split].view(*blocks, *shape.layer.state))
        self._histories = list(numbers[split:].view(*blocks, *shape.layer.history))
        self._pool = PagePool(num_seats)
        self._seats: dict[int, int] = {}  # by request
        self.lengths: dict[int, int] = {}  # by request: the tokens that its states cover
        self._uncommitted: dict[int, list[Tensor]] = {}  # by request: each layer's tentative inputs
        self._rules: dict[int, DeltaRule] = {}  # by layer: the weights that read them

    def begin(self, batch: Batch) -> "RecurrentPass":
        """A span that is tentative throughout continues its request's uncommitted chain. Any other drops that chain."""
        earlier, kept, parents, starts = [], [], [], [0]
        for span in batch.spans:
            chain = self._uncommitted.pop(span.request_id, [])
            earlier.append([] if span.num_certain else chain)
            num_earlier = len(earlier[-1][0]) if earlier[-1] else 0
            own = [*chain_parents(num_earlier), *(num_earlier + parent for parent in span.parents)]
            parents += [CONTEXT if parent == CONTEXT else starts[-1] + parent for parent in own]
            starts.append(len(parents))
            self.lengths[span.request_id] = self.lengths.get(span.request_id, 0) + span.num_certain
            kept.append(self._uncommitted.setdefault(span.request_id, []) if span.num_tentative else None)
        seats = [self._seat(span.request_id) for span in batch.spans]
        scan = Scan(seats, starts, [span.num_certain for span in batch.spans], parents)
        return RecurrentPass(self, batch, scan, self._ops.plan_scan(scan), earlier, kept)

    def run(self, layer: int, rule: DeltaRule, projected: Tensor, plan: object) -> Tensor:
        self._rules[layer] = rule
        return rule(projected, self._states[layer], self._histories[layer], plan)

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        """For each request, absorb these of its uncommitted rows, a path from their root, and drop the others."""
        chains = {id: self._uncommitted.pop(id, []) for id in paths}
        if not (accepted := {id: list(path) for id, path in paths.items() if path}):
            return
        scan = Scan.of_chains([self._seats[id] for id in accepted], [len(path) for path in accepted.values()])
        plan = self._ops.plan_scan(scan)
        for id, path in accepted.items():
            self.lengths[id] += len(path)
        for layer, rule in self._rules.items():
            self.run(layer, rule, torch.cat([chains[id][layer][path] for id, path in accepted.items()]), plan)

    def of_request(self, request_id: int) -> list[Tensor]:
        """Views of each layer's state, then of each layer's convolution history."""
        return [layer[self._seats[request_id]] for layer in (*self._states, *self._histories)]

    def restore(self, request_id: int, copies: Sequence[Tensor], length: int) -> None:
        self._seat(request_id)
        self.lengths[request_id] = length
        for part, copy in zip(self.of_request(request_id), copies, strict=True):
            part.copy_(copy)

    def release(self, request_id: int) -> None:
        self.lengths.pop(request_id, None)
        self._uncommitted.pop(request_id, None)
        if request_id in self._seats:
            for part in self.of_request(request_id):
                self._region.discard(part)
            self._pool.give_back([self._seats.pop(request_id)])

    def _seat(self, request_id: int) -> int:
        if request_id not in self._seats:
            self._seats[request_id] = self._pool.take()
            for part in self.of_request(request_id):
                part.zero_()
        return self._seats[request_id]


@dataclass(frozen=True)
class RecurrentPass:
    """Planned once for a pass, and run in every recurrent layer, in order."""

    states: RecurrentStates
    batch: Batch
    scan: Scan
    plan: object
    earlier: Sequence[list[Tensor]]  # for each span, each layer's uncommitted rows that go before its own
    kept: Sequence[list[Tensor] | None]  # for each span with tentative rows, where their inputs go

    def __call__(self, layer: int, rule: DeltaRule, projected: Tensor) -> Tensor:
        sizes, ends = [len(span.tokens) for span in self.batch.spans], self.scan.row_starts[1:]
        if continued := any(self.earlier):
            pairs = zip(self.earlier, projected.split(sizes), strict=True)
            projected = torch.cat([part for chain, own in pairs for part in (*chain[layer : layer + 1], own)])
        for kept, start, count, end in zip(self.kept, self.scan.row_starts, self.scan.num_certain, ends, strict=False):
            if kept is not None:
                kept.append(projected[start + count : end].clone())
        output = self.states.run(layer, rule, projected, self.plan)
        if continued:
            return torch.cat([output[end - size : end] for size, end in zip(sizes, ends, strict=True)])
        return output
