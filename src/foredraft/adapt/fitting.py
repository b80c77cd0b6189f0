"""The bundled drafter, fitted to another target by regression. Its layers stay, and what meets the target is new."""

import bisect
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.adapt.passages import NO_PLACE
from foredraft.adapt.pieces import Pieces
from foredraft.adapt.reading import Reading
from foredraft.adapt.ridge import ridge
from foredraft.adapt.samples import Sample
from foredraft.adapt.source import Source
from foredraft.adapt.tables import fit_tables
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.checkpoints.weights import Weights
from foredraft.core.errors import InsufficientMemoryError, TrainingError
from foredraft.core.memory import available_bytes, format_bytes
from foredraft.drafters import selection
from foredraft.drafters.dspark import DSparkSpec
from foredraft.drafters.formats import FORMAT_VERSION, DrafterConfig
from foredraft.drafters.methods import recognise
from foredraft.drafters.vocabulary import TOKEN_OFFSETS
from foredraft.engine.loading import Loaded
from foredraft.target.spec import TargetSpec

FUSION = "fc.weight"

_PENALTY = 0.3  # in rows, for each of the features
# The root mean square of a trained projection, on standardised features. A norm follows, so no guess depends on it.
# But an optimiser's steps have a fixed size, and would swamp the regression's weights, which are a sixth as large.
_TRAINED_SIZE = 0.06

_USUAL_BYTES = 600_000_000  # the source's tables and the bundled drafter, in fp32
_BYTES_PER_FEATURE = 90_000  # the passages' states, twice, and a piece of them in fp32
_BYTES_PER_FEATURE_PAIR = 5  # the regression's matrix, and a copy of a quarter of it
_BYTES_PER_TOKEN = 5_200  # of the vocabulary: its rows, in parts and joined


@dataclass(frozen=True)
class Fitted:
    tensors: dict[str, Tensor]
    token_ids: Tensor  # of its head's rows

    @classmethod
    def of_checkpoint(cls, tensors: dict[str, Tensor]) -> Self:
        offsets = tensors.pop(TOKEN_OFFSETS)
        return cls(tensors, offsets + torch.arange(len(offsets)))

    def checkpoint(self) -> dict[str, Tensor]:
        return self.tensors | {TOKEN_OFFSETS: self.token_ids - torch.arange(len(self.token_ids))}


def taps_for(target: TargetSpec) -> list[int]:
    """An early state that names the token, one from the middle, and a late one that foresees the next token."""
    last = target.num_layers - 1
    return sorted({min(2, last), min(round(0.625 * (last + 1)), last), last})


def mask_token_for(target: TargetSpec, tokenizer: Tokenizer) -> int:
    """The last special token that does not end a reply. Those of a chat template come first."""
    unused = set(tokenizer.special_tokens.values()) - tokenizer.end_tokens
    return max((token for token in unused if token < target.vocab_size), default=target.vocab_size - 1)


def fitted_config(loaded: Loaded) -> DrafterConfig:
    target = loaded.target.spec
    bundled = _bundled_fields()
    keys: dict[str, Any] = {
        "mask_token_id": mask_token_for(target, loaded.tokenizer),
        "draft_vocab_size": min(bundled["draft_vocab_size"], target.vocab_size),
        "target_layer_ids": [tap - 1 for tap in taps_for(target)],
        "target_hidden_size": target.hidden_size,
        "input_embedding_scale": 1.0,
    }
    others = {
        "vocab_size": target.vocab_size,
        "num_target_layers": target.num_layers,
        "max_position_embeddings": target.context_length,
        "dflash_config": bundled["dflash_config"] | keys,
        "foredraft": {"format_version": FORMAT_VERSION},
    }
    return recognise("the fitted drafter", bundled | keys | others)


def require_fitting_memory(spec: DSparkSpec) -> None:
    """Linux would end the process rather than refuse the memory."""
    regression = spec.feature_size * (_BYTES_PER_FEATURE + _BYTES_PER_FEATURE_PAIR * spec.feature_size)
    needed = _USUAL_BYTES + max(regression, _BYTES_PER_TOKEN * spec.vocab_size)
    if needed > (free := available_bytes()):
        raise InsufficientMemoryError(
            f"fitting needs {format_bytes(needed)} of memory, but {format_bytes(free)} is free"
        )


def fit(loaded: Loaded, spec: DSparkSpec, reading: Reading, replies: Sequence[Sample] = ()) -> Pieces[Fitted]:
    """From the passages that were read. The target's own `replies` help to choose the drafter's vocabulary."""
    source = Source.read()
    yield
    weights = Weights(Checkpoint(selection.BUNDLED_FOLDER))
    tensors = {}
    for name in weights:
        tensors[name] = weights.tensor(name) if name == TOKEN_OFFSETS else weights.numbers(name)
        yield
    tensors[FUSION] = yield from _fit_fusion(loaded, spec, reading, source, tensors[FUSION])
    bundled_mask = _bundled_fields()["mask_token_id"]
    tables, token_ids = yield from fit_tables(
        loaded, spec, source, tensors, bundled_mask, [*reading.store.samples, *replies]
    )
    del tensors[TOKEN_OFFSETS]
    return Fitted(tensors | tables, token_ids)


def _bundled_fields() -> dict[str, Any]:
    return dict(json.loads((selection.BUNDLED_FOLDER / "config.json").read_bytes()))


def _fit_fusion(loaded: Loaded, spec: DSparkSpec, reading: Reading, source: Source, bundled: Tensor) -> Pieces[Tensor]:
    """From the target's features to those that the drafter had from its own target, on the same text.

    A token is paired with the source's that holds its last character.
    """
    inputs, outputs = [], []
    squares = torch.zeros(spec.feature_size)
    for number, sample in zip(reading.numbers, reading.store.samples, strict=True):
        known = source.places[number]
        places = reading.passages[number].places(loaded.tokenizer, sample.tokens.tolist(), sample.num_prompt_tokens)
        rows = [row for row, place in enumerate(places[:-1]) if place != NO_PLACE and place <= known[-1]]
        inputs.append(sample.read_states(slice(None))[rows, : spec.feature_size])
        outputs.append(source.features[number][[bisect.bisect_left(known, places[row]) for row in rows]])
        squares += inputs[-1][1:].float().square().sum(0)  # a sequence's first token has states far above the rest
        yield
    if not inputs:
        raise TrainingError("the model's context is too short for the text that a drafter is fitted on")
    scales = (squares / sum(map(len, inputs))).clamp(min=1e-12).rsqrt()
    for states in inputs:  # the drafter norms what it has fused, so a row's length is free
        states.copy_(functional.rms_norm(states * scales, scales.shape))
        yield
    prior = (bundled / scales).T if bundled.shape[1] == spec.feature_size else None  # it may be a fine-tune
    penalty = _PENALTY * spec.feature_size
    weights = yield from ridge(loaded.target.ops, torch.cat(inputs), torch.cat(outputs), penalty, prior)
    weights *= _TRAINED_SIZE / weights.square().mean().sqrt().clamp(min=1e-12)
    return (weights.T * scales).contiguous()
