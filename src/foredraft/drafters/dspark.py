"""DSpark: DFlash with a low-rank head that shifts each slot's logits by the token drafted before it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from foredraft.core.errors import CheckpointError
from foredraft.drafters.dflash.drafter import DFlashDrafter, Slots
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.formats import Z_LAB_TAP_IDS, DrafterConfig, TapIds
from foredraft.drafters.method import FeatureMethod
from foredraft.drafters.trees import Growth
from foredraft.layers.loader import Loader, Survey
from foredraft.layers.outline import Shapes
from foredraft.target.spec import TargetSpec

MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_TANH = 1.0  # as a soft cap
_MIXERS = {"gated": "markov_head.gate_proj", "rnn": "markov_head.joint_proj"}


@dataclass(frozen=True, kw_only=True)
class DSparkSpec(DFlashSpec):
    USUALLY_FROM_ANCHOR = True

    rank: int  # 0 for no head
    head_type: str

    @classmethod
    def _fields(cls, config: DrafterConfig, target: TargetSpec) -> dict[str, Any]:
        rank = config.keys.get("markov_rank", 256)
        head_type = config.keys.get("markov_head_type", "vanilla")
        if head_type not in ("vanilla", *_MIXERS):
            raise CheckpointError(f"the markov_head_type {head_type!r} is not supported, only vanilla, gated and rnn")
        return super()._fields(config, target) | {"rank": rank, "head_type": head_type}

    @property
    def mixer_shape(self) -> tuple[int, int]:
        rank = self.rank
        hidden = self.stack.hidden_size
        return (rank, hidden + rank) if self.head_type == "gated" else (3 * rank, 2 * rank + hidden)

    def tensor_shapes(self) -> Shapes:
        survey = Survey()
        if self.rank:
            MarkovHead(self, survey)
        return super().tensor_shapes() | survey.outline.tensors


class MarkovHead:
    """For serving and for training."""

    def __init__(self, spec: DSparkSpec, load: Loader) -> None:
        self._ops = load.ops
        self._type = spec.head_type
        self.embedding = load.linear(load.matrix(MARKOV_IN.removesuffix(".weight"), spec.vocab_size, spec.rank))
        self.output = load.linear(load.matrix(MARKOV_OUT.removesuffix(".weight"), spec.draft_vocab_size, spec.rank))
        if mixer := _MIXERS.get(spec.head_type):
            self._mix = load.linear(load.matrix(mixer, *spec.mixer_shape, biased=True))

    def step(self, embedded: Tensor, hidden: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """What `output` turns into a shift of the logits, and the next states. States start as zeros."""
        ops = self._ops
        if self._type == "gated":
            return ops.gate(embedded, self._mix(ops.join([hidden, embedded]))), states
        if self._type == "rnn":
            gate, candidate, output = self._mix(ops.join([states, embedded, hidden])).chunk(3, 1)
            candidate = ops.softcap(candidate, _TANH)
            kept = ops.gate(ops.add(states, candidate, -1), gate)
            return ops.softcap(output, _TANH), ops.add(kept, candidate)
        return embedded, states


class DSparkDrafter(DFlashDrafter):
    spec: DSparkSpec

    def _load_method(self, load: Loader) -> None:
        super()._load_method(load)
        if self.spec.rank:
            self._head = MarkovHead(self.spec, load)

    def _draw(self, slots: Slots, growth: Growth) -> None:
        if not self.spec.rank:
            return super()._draw(slots, growth)
        states = None
        for _, rows in slots.steps(growth):
            embedded = self._head.embedding.rows(growth.previous_tokens())
            states = self._ops.zeros_like(embedded) if states is None else self._rows(states, growth.previous_rows())
            shift, states = self._head.step(embedded, self._rows(slots.hidden, rows), states)
            growth.extend(self._head.output.add_to(self._rows(slots.logits, rows), shift), self._vocabulary.token_ids)


def _recognise(config: DrafterConfig) -> TapIds | None:
    is_dspark = config.architecture in ("Qwen3DSparkModel", "DSparkDraftModel") or "markov_rank" in config.keys
    return Z_LAB_TAP_IDS if is_dspark else None


METHOD = FeatureMethod("dspark", _recognise, DSparkSpec.read, DSparkDrafter)
