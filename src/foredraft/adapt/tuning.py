"""A drafter goes on learning from what its engine serves, in rounds that new replies pay for."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from foredraft.adapt import rounds
from foredraft.adapt.capture import Capture
from foredraft.adapt.descent.bases import read_bases
from foredraft.adapt.keeping import Keeping, Kept
from foredraft.adapt.pieces import Pieces, within
from foredraft.adapt.samples import STORED_DTYPE
from foredraft.adapt.traffic import Traffic
from foredraft.adapt.verdict import Win
from foredraft.checkpoints.weights import Weights
from foredraft.core.errors import InsufficientMemoryError, TrainingError
from foredraft.core.files import stamps
from foredraft.core.memory import trim_heap
from foredraft.drafters.dflash.drafter import DFlashDrafter
from foredraft.drafters.tuned import TunedDrafter
from foredraft.drafters.vocabulary import open_weights
from foredraft.engine.core import Engine
from foredraft.layers.precision import Precision
from foredraft.ops.weight import Weight

_log = logging.getLogger(__name__)

_PASSES = 2  # more would learn so little text by heart
_SECONDS_PER_TOKEN = 0.1  # of new replies, after which a round is given up
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class _Rounded:
    """A drafter's tensors, with its matrices already in the format that they are served in."""

    tensors: dict[str, Tensor]
    matrices: dict[str, Weight]

    @classmethod
    def of(cls, tensors: dict[str, Tensor], precision: Precision) -> Pieces["_Rounded"]:
        matrices = {}
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                format = precision.of_matrix(name, tuple(tensor.shape), Weight.of(tensor).format)
                parts = []
                for rows in tensor.split(_ROWS_AT_ONCE):
                    parts.append(Weight.of(rows).to(format))
                    yield
                matrices[name] = Weight.joined(parts)
        return cls(tensors, matrices)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def weight(self, name: str, *, transposed: bool = False) -> Weight:
        assert not transposed, "no drafter stores a matrix so"
        return self.matrices[name]

    def numbers(self, name: str) -> Tensor:
        return self.tensors[name].float()


class Tuning:
    """There is one set of learned weights. It belongs to the salt whose replies are captured, and goes with it."""

    def __init__(self, engine: Engine, index: int, tell: Callable[[str], None], is_wanted: Callable[[], bool]) -> None:
        base = engine.drafters[index]
        assert isinstance(base, DFlashDrafter)
        self._engine = engine
        self._index = index
        self._base = base
        self._tell = tell
        self._is_wanted = is_wanted
        self._files = Weights(base.checkpoint, base.RENAMED).files
        self._stamps = stamps(self._files)
        self.capture = Capture(base.taps, engine.target.spec.hidden_size)
        self._keeping: Keeping | None = None
        self._kept: Kept | None = None
        self._traffic: Traffic | None = None  # which `_tensors` are learned from
        self._tensors: dict[str, Tensor] | None = None
        self._pieces: Pieces[None] | None = None
        self._has_warned = False

    @classmethod
    def of(cls, engine: Engine, tell: Callable[[str], None], is_wanted: Callable[[], bool]) -> "Tuning | None":
        """None if no drafter can learn, or if no request may owe anything to another."""
        for index, drafter in enumerate(engine.drafters) if engine.limits.prefix_cache_bytes else ():
            if isinstance(drafter, DFlashDrafter) and rounds.round_bytes(drafter.spec) <= rounds.MOST_BYTES:
                return cls(engine, index, tell, is_wanted)
        return None

    def keep(self) -> None:
        """Take up what earlier runs have left on disk, and leave there what is learned."""
        target = self._engine.target
        adapter = target.weights.checkpoint.adapter
        try:
            files = self._stamps + stamps([adapter.path] if adapter else [])
            contents = [[size, pieces] for _, size, _, _, pieces in files]  # the same after a new installation
            self._keeping = Keeping(target.spec.name, [contents, self._base.taps, self._base.spec.stack.interleaved])
        except OSError as error:
            _log.warning("what is learned while idle cannot be kept on disk (%s); set FOREDRAFT_CACHE", error)
        if self._keeping and (salt := self._keeping.latest_salt()) is not None:
            self.capture.traffic = Traffic(salt)

    @property
    def is_due(self) -> bool:
        if not (traffic := self.capture.traffic):
            return False
        if traffic is not self._traffic and (self._traffic or self._keeping):
            return True
        return bool(self._pieces or traffic.is_ripe or (self._kept and self._kept.lags(traffic)))

    def advance(self) -> None:
        """One piece, while it `is_due`."""
        traffic = self.capture.traffic
        assert traffic is not None
        if traffic is not self._traffic:
            self._traffic = traffic
            self._pieces = self._turn_to(traffic)
        self._pieces = self._pieces or self._work(traffic)
        try:
            next(self._pieces)
        except StopIteration:
            self._pieces = None

    def drop_round(self) -> bool:
        """Whether one was under way. It counts as never begun, but for its checkpoint."""
        if not (self._pieces and self._traffic and self._traffic.is_in_use):
            return False
        self._pieces.close()
        self._pieces = None
        self._traffic.let_go()
        return True

    def _turn_to(self, traffic: Traffic) -> Pieces[None]:
        if self._tensors:
            self._tensors = None
            self._engine.swap_weights(self._index, self._base)
        self._kept = self._keeping.of(traffic.salt) if self._keeping else None
        if self._kept:
            if tensors := self._kept.read_weights(dict(self._base.spec.tensor_shapes())):
                yield from self._serve(traffic, tensors)
            yield from self._kept.read_traffic(traffic)

    def _work(self, traffic: Traffic) -> Pieces[None]:
        yield from self._save(traffic)
        if traffic.is_ripe:
            for _ in self._round(traffic):
                yield
                yield from self._save(traffic)

    def _save(self, traffic: Traffic) -> Pieces[None]:
        if self._kept:
            yield from self._kept.write_traffic(traffic)

    def _round(self, traffic: Traffic) -> Pieces[None]:
        """One that loses leaves nothing behind, and the next has its replies too."""
        num_tokens = traffic.tally.num_new_tokens
        learned = traffic.learned
        traffic.is_in_use = True
        result = None
        if self._has_memory():
            round = rounds.Round(
                target=self._engine.target,
                spec=replace(self._base.spec, stack=replace(self._base.spec.stack, interleaved=False)),
                learned=[reply.sample for reply in learned],
                held_out=[reply.sample for reply in traffic.held_out],
                passes=_PASSES,
                is_wanted=self._is_wanted,
                checkpoint=self._kept.checkpoint if self._kept else None,
            )
            result = yield from within(_SECONDS_PER_TOKEN * num_tokens, self._learn(round))
        yield
        trim_heap()
        if result:
            win, tensors = result
            yield from self._serve(traffic, tensors)
            gain = f"{win.gain:.0%} more right guesses on held-out ones"
            self._tell(f"the drafter has learned from {len(learned)} replies: {gain}")
        if self._kept:
            yield from self._kept.end_round(result[1] if result else None)
        traffic.settle(num_tokens, learned, has_won=bool(result))

    def _has_memory(self) -> bool:
        try:
            rounds.require_round_memory(self._base.spec)
        except InsufficientMemoryError as error:
            if not self._has_warned:
                _log.warning("learning while idle is put off: %s", error)
            self._has_warned = True
            return False
        return True

    def _learn(self, round: rounds.Round) -> Pieces[tuple[Win, dict[str, Tensor]] | None]:
        base = self._base
        if stamps(self._files) != self._stamps:
            raise TrainingError(f"{base.checkpoint.name} has changed since it was loaded")
        weights, _ = open_weights(base.checkpoint, base.spec, base.RENAMED)
        bases, token_ids = yield from read_bases(weights, base.spec, STORED_DTYPE)
        del weights
        for name, tensor in (self._tensors or {}).items():
            bases[name].copy_(tensor)
        yield
        if not (result := (yield from round.run(bases, token_ids))):
            return None
        win, tensors = result
        return win, {name: tensors[name].to(STORED_DTYPE) for name in base.spec.tensor_shapes()}

    def _serve(self, traffic: Traffic, tensors: dict[str, Tensor]) -> Pieces[None]:
        rounded = yield from _Rounded.of(tensors, Precision(self._base.format))
        yield
        tuned = TunedDrafter(self._base, self._base.with_layers(rounded), traffic.salt, self._engine.learning_salt_of)
        self._engine.swap_weights(self._index, tuned)
        self._tensors = tensors
