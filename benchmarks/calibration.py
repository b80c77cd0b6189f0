"""Rebuilds what is shipped for fitting, from the passages, the bundled drafter and its own target.

python -m benchmarks.calibration
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.adapt import passages
from foredraft.adapt.fitting import FUSION
from foredraft.adapt.pieces import finished
from foredraft.adapt.reading import Reading
from foredraft.adapt.ridge import ridge
from foredraft.adapt.samples import Sample
from foredraft.adapt.source import Source
from foredraft.adapt.spelling import token_texts
from foredraft.checkpoints.weights import Weights
from foredraft.core.config import EngineConfig
from foredraft.drafters.fingerprint import Fingerprint
from foredraft.engine.loading import Loaded, load
from foredraft.engine.replay import Transcript, replay
from foredraft.prompts import Prompt
from foredraft.train.prompt_pool import BUILT_IN, PromptPool

NUM_EMBEDDED = 6144
_SAMPLES_FOR_THE_CONSTANT = 8


def source_of(loaded: Loaded, num_embedded: int, prompts: Sequence[Prompt]) -> Source:
    """`loaded` has the drafter that is to be fitted to others. The prompts help to tell the commonest tokens."""
    features = loaded.selected.features
    spec, tokenizer = features.spec, loaded.tokenizer
    fusion = Weights(features.checkpoint).numbers(FUSION)
    with tempfile.TemporaryDirectory() as folder:
        reading = Reading(loaded, spec.taps, Path(folder))
        finished(reading.read(512))
        samples = [sample for _, sample in sorted(zip(reading.numbers, reading.store.samples, strict=True))]
        places, fused = [], []
        for passage, sample in zip(reading.passages, samples, strict=True):
            ends = passage.places(tokenizer, sample.tokens.tolist(), sample.num_prompt_tokens)[:-1]
            rows = [row for row, end in enumerate(ends) if end != passages.NO_PLACE]
            places.append([ends[row] for row in rows])
            states = sample.read_states(slice(None))[rows, : spec.feature_size].float()
            fused.append(functional.rms_norm(states @ fusion.T, fusion.shape[:1]))
        constant = _constant(loaded, samples[:_SAMPLES_FOR_THE_CONSTANT])
    ids = _commonest(loaded, samples, prompts)[:num_embedded].sort().values
    return Source(
        texts=finished(token_texts(tokenizer, spec.vocab_size)),
        end_token=min(tokenizer.end_tokens),
        embedded_ids=ids,
        embedding=loaded.target.embedding.rows(ids.tolist()),
        constant=constant,
        places=places,
        features=fused,
    )


def _commonest(loaded: Loaded, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> Tensor:
    """The special tokens first. Among equals, a lower id is the commoner."""
    counts = torch.zeros(loaded.target.spec.vocab_size)
    for prompt in prompts:
        counts[loaded.tokenizer.encode(prompt.raw_text)] += 1
    for sample in samples:
        counts[sample.tokens] += 4
    counts += 4000 / torch.arange(1, len(counts) + 1)
    counts[list(loaded.tokenizer.special_tokens.values())] = torch.inf
    return counts.argsort(descending=True, stable=True)


def _constant(loaded: Loaded, samples: Sequence[Sample]) -> Tensor:
    (drafter,) = loaded.drafters
    taps = [*drafter.taps, loaded.target.spec.num_layers]
    transcripts = [
        Transcript(
            s.tokens.tolist(),
            s.num_prompt_tokens,
            False,
            taps,
            s.read_states(slice(None)).float().unflatten(1, (len(taps), -1)),
        )
        for s in samples
    ]
    outputs, head = [], drafter._vocabulary.head
    drafter._vocabulary.head = lambda hidden: outputs.append(hidden.clone()) or head(hidden)
    replay(loaded.target, transcripts, drafter, 3)
    drafter._vocabulary.head = head
    rows = torch.cat(outputs)
    penalty = 0.01 * len(rows) * float(rows.square().mean())
    return finished(ridge(loaded.target.ops, rows, torch.ones(len(rows), 1), penalty))[:, 0]


def main() -> None:
    loaded = load(EngineConfig(drafter="bundled", draft_tokens=3, weights="int8"))
    source = source_of(loaded, NUM_EMBEDDED, PromptPool.read(BUILT_IN).learned)
    source.write(Fingerprint.of(loaded.target, loaded.tokenizer), passages.FOLDER)


if __name__ == "__main__":
    main()
