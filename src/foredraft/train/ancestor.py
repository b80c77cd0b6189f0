"""The drafter that `--init` names, as a run's fixed start."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from foredraft.adapt.descent.bases import read_bases
from foredraft.adapt.descent.parameters import MASK
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.pieces import finished
from foredraft.checkpoints.weights import require_memory
from foredraft.core.errors import OptionError
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.dflash2 import DFlash2Drafter
from foredraft.drafters.layout import INTERLEAVED
from foredraft.drafters.selection import Selected
from foredraft.drafters.vocabulary import EMBEDDING, open_weights
from foredraft.engine.loading import Loaded
from foredraft.ops.formats import Format
from foredraft.target.spec import HEAD
from foredraft.train.design import Design


@dataclass(frozen=True)
class Ancestor:
    design: Design
    tensors: dict[str, Tensor]
    token_ids: Tensor | None  # None if the run is to choose them

    def with_head(self, recipe: Recipe, vocab_size: int) -> "Ancestor":
        """As a DSpark drafter. A vocabulary is kept only where the drafter has output rows of its own for it."""
        if HEAD in self.tensors:
            return replace(self, design=self.design.with_head(recipe, len(self.tensors[HEAD])))
        design = self.design.with_head(recipe, min(vocab_size, recipe.max_draft_vocab_size))
        return replace(self, design=design, token_ids=None)

    @classmethod
    def load(cls, selection: Sequence[Selected], loaded: Loaded) -> "Ancestor":
        features = selection[0].features if selection else None
        target = loaded.target
        if not features or not isinstance(spec := features.spec, DFlashSpec):
            raise OptionError("--init must name a DFlash, DFlash2 or DSpark drafter, or `bundled`")
        layout = loaded.layout_of(selection[0])
        stack = replace(spec.stack, interleaved=layout is not None and layout.name == INTERLEAVED)
        weights, shapes = open_weights(features.checkpoint, spec, DFlash2Drafter.RENAMED)
        require_memory(features.checkpoint.name, shapes, Format.FP32, target.ops.device)
        weights.check_finite(shapes)
        if "target_hidden_size" in features.config.keys and not (EMBEDDING in weights and HEAD in weights):
            raise OptionError(f"--init names a drafter with a target_hidden_size, so it needs {EMBEDDING} and {HEAD}")
        tensors, token_ids = finished(read_bases(weights, replace(spec, stack=stack)))
        design = replace(Design.of(features.config, spec, target.spec), own_mask=MASK in tensors)
        return cls(design, tensors, token_ids)
