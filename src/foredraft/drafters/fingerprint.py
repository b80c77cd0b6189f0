"""What tells a model from others of its shape, whatever file it comes from and however it is quantised."""

import hashlib
from dataclasses import dataclass

import torch

from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.batch import Batch, Span, chain_parents
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec

_TEXT = "Sure! To find the mean of the list, we first add up all of its numbers, and then divide."
_NUM_TOKENS = 16
_NUM_CHANNELS = 256
_HALF_A_BF16_STEP = 2**-8  # of a number, at most
_DISTANCES = ((2, 0.04), (1, 0.15), (0.5, 0.6), (0, 0.9))  # that rounding explains, by the least bytes of a weight


@dataclass(frozen=True)
class Fingerprint:
    """All of it is JSON.

    No quantiser rounds the last norm, and a full fine-tune changes it. A merged adapter does not, so the states on
    a few tokens must also lie as close as rounding leaves them.
    """

    shape: list[int]
    adapter: str  # a digest, if the model carries one
    tokens: list[int]
    norm: list[float]
    states: list[float]  # from the middle layer, with a mean square of 1
    bytes_per_weight: float  # in its coarsest format

    @classmethod
    def of(cls, target: Target, tokenizer: Tokenizer) -> "Fingerprint":
        """It costs one short pass."""
        spec = target.spec
        tokens = tokenizer.encode(_TEXT, templated=True)[:_NUM_TOKENS]
        batch = Batch.of([Span(0, tokens, chain_parents(len(tokens)), 0, [0])])
        features = target.forward(batch, target.new_cache(1, 1), [(spec.num_layers + 1) // 2]).features
        assert features is not None
        states = features.cpu()[1:, :_NUM_CHANNELS]  # the first token's dwarf the others
        states = (states - states.mean(0)) / states.std(0, correction=0).clamp(min=1e-9)
        norm = target.stack.norm.weight.cpu()
        rounded = [round(each, 3) for each in states.nan_to_num().flatten().tolist()]
        coarsest = min(format.bytes_per_weight for format in target.formats.values())
        return cls(shape_of(spec), _adapter_digest(target), tokens, norm.tolist(), rounded, coarsest)

    def distance(self, other: "Fingerprint") -> float:
        return float((torch.tensor(self.states) - torch.tensor(other.states)).square().mean().sqrt())

    def matches(self, other: "Fingerprint") -> bool:
        if (self.shape, self.adapter, self.tokens) != (other.shape, other.adapter, other.tokens):
            return False
        if not torch.allclose(torch.tensor(self.norm), torch.tensor(other.norm), rtol=_HALF_A_BF16_STEP, atol=1e-6):
            return False
        coarser = min(self.bytes_per_weight, other.bytes_per_weight)
        return self.distance(other) <= next(most for least_bytes, most in _DISTANCES if coarser >= least_bytes)


def _adapter_digest(target: Target) -> str:
    if not (adapter := target.weights.checkpoint.adapter):
        return ""
    with adapter.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shape_of(spec: TargetSpec) -> list[int]:
    return [spec.vocab_size, spec.hidden_size, spec.num_layers]
