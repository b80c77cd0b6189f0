"""From the names that a target's tensors were saved under to those of its architecture."""

import logging
import re
from collections.abc import Callable, Container
from functools import partial

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.weights import Weights
from foredraft.target.spec import HEAD, MTP_PREFIX, TargetSpec, blaming_header

_log = logging.getLogger(__name__)

# Which of these stand before a part depends on the class that was saved, on transformers' version, and on the trainer.
_WRAPPERS = re.compile(r"((model|language_model|text_model|module|_orig_mod)\.)*")
_HEAD_MODULE = HEAD.removesuffix("weight")


def own_names(spec: TargetSpec) -> Callable[[str], str]:
    inner_names = (name.removeprefix(spec.architecture.prefix) for name in spec.tensor_shapes(own_head=False))
    return partial(_own_name, spec, {name.partition(".")[0] for name in inner_names})


def own_weights(checkpoint: Checkpoint, spec: TargetSpec) -> Weights:
    """Under the architecture's names, however they were saved."""
    weights = Weights(checkpoint, own_names(spec))
    if spec.tied and HEAD in weights and spec.embedding_name not in weights:  # either of two tied tensors may be kept
        weights.move(HEAD, spec.embedding_name)
    return weights


def check_weights(weights: Weights, spec: TargetSpec, *, warns: bool) -> None:
    """A converter writes only what acts, so nothing in a GGUF is taken to be unused."""
    unused = [] if spec.is_gguf else [name for name in weights if _is_unused(spec, name)]
    weights.discard(unused)
    shapes = spec.tensor_shapes(own_head=not spec.tied or HEAD in weights)
    with blaming_header(spec.is_gguf):
        weights.check(shapes, unchecked=partial(_has_own_check, spec))
    if unused and warns:
        _log.warning("%s has tensors that its config.json has no use for, such as %s", spec.name, unused[0])


def _own_name(spec: TargetSpec, decoder_parts: Container[str], stored_name: str) -> str:
    bare = _unwrapped(stored_name)
    if bare.partition(".")[0] in decoder_parts:
        return spec.architecture.prefix + bare
    for module in spec.vision.modules if spec.vision else ():
        if bare.startswith(part := _unwrapped(module)):
            return module + bare.removeprefix(part).removeprefix("vision_model.")  # transformers 4 nests SigLIP so
    return bare


def _has_own_check(spec: TargetSpec, name: str) -> bool:
    """A vision tower and an MTP head check their own tensors. Others are known to go unread."""
    parts = (*(spec.vision.modules if spec.vision else ()), *([MTP_PREFIX] if spec.architecture.has_mtp else ()))
    return name.startswith((*parts, *spec.architecture.skipped)) or name in spec.outline.ignored


def _is_unused(spec: TargetSpec, name: str) -> bool:
    """Whether it belongs to no module of the config's model, as a trainer's value head or a layer that was cut off.

    transformers also skips an unknown tensor within a module. We do not, since it is probably meant to act there.
    """
    if layer := re.match(rf"{re.escape(spec.architecture.prefix)}layers\.(\d{{1,9}})\.", name):
        return int(layer[1]) >= spec.num_layers
    return not name.startswith((spec.architecture.prefix, _HEAD_MODULE)) and not _has_own_check(spec, name)


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1)
