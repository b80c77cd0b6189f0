"""From the `--drafter` option to a recognised drafter that fits the target."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.config import EngineConfig, flag
from foredraft.drafters.dflash.drafter import DFlashDrafter
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.dflash2 import DFlash2Drafter, DFlash2Spec
from foredraft.drafters.dspark import DSparkDrafter, DSparkSpec
from foredraft.drafters.eagle3 import Eagle3Drafter, Eagle3Spec
from foredraft.drafters.formats import DrafterConfig
from foredraft.drafters.layout import INTERLEAVED
from foredraft.drafters.mtp import MtpDrafter, has_mtp_head
from foredraft.drafters.ngram import NgramDrafter
from foredraft.drafters.protocol import Drafter
from foredraft.drafters.small_model import SmallModelDrafter, check_vocabulary
from foredraft.drafters.spec import FeatureSpec
from foredraft.errors import DrafterMismatchError, OptionError
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.spec import TargetSpec
from foredraft.models.target import Target
from foredraft.models.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

BUNDLED_FOLDER = Path(__file__).parent / "bundled" / "smollm2-360m-instruct"

AUTO_DRAFT_TOKENS = 3
"""On a CPU each verified row has a price. docs/performance.md shows what longer chains earn."""

_FEATURE_METHODS: dict[str, tuple[Callable[[DrafterConfig, TargetSpec], FeatureSpec], Callable[..., Drafter]]] = {
    "dflash": (DFlashSpec.read, DFlashDrafter),
    "dflash2": (DFlash2Spec.read, DFlash2Drafter),
    "dspark": (DSparkSpec.read, DSparkDrafter),
    "eagle3": (Eagle3Spec.read, Eagle3Drafter),
}


@dataclass(frozen=True)
class FeatureCheckpoint:
    """A drafter that reads the target's features, as its config describes it."""

    checkpoint: Checkpoint
    config: DrafterConfig
    spec: FeatureSpec

    @classmethod
    def read(cls, checkpoint: Checkpoint, config: DrafterConfig, target: TargetSpec) -> "FeatureCheckpoint":
        return cls(checkpoint, config, _FEATURE_METHODS[config.method][0](config, target))

    def load(self, target: Target, precision: str, layout: str | None) -> Drafter:
        spec = replace(self.spec, stack=replace(self.spec.stack, interleaved=layout == INTERLEAVED))
        return _FEATURE_METHODS[self.config.method][1](self.checkpoint, spec, target, precision)


@dataclass(frozen=True)
class Selected:
    """Known from configs and tensor names alone, so that a misfit is refused before any weights are downloaded."""

    name: str
    method: str
    draft_tokens: int
    features: FeatureCheckpoint | None = None
    model: tuple[Checkpoint, TargetSpec] | None = None

    def load(self, target: Target, tokenizer: Tokenizer, precision: str, layout: str | None) -> Drafter:
        if self.features:
            return self.features.load(target, precision, layout)
        if self.model:
            check_vocabulary(*self.model, target.spec, tokenizer)
            return SmallModelDrafter(*self.model, target, precision)
        return MtpDrafter(target, precision) if self.method == "mtp" else NgramDrafter()


def select_drafter(
    config: EngineConfig, target_files: Checkpoint, target: TargetSpec, *, or_plain: bool = True
) -> Selected | None:
    """Without `or_plain`, it is an error when `auto` finds nothing."""
    name = config.drafter_name
    if name == "none":
        _refuse(config, ("draft_tokens", "draft_rope", "draft_weights"), "with --drafter none; name a drafter")
        return None
    if name == "ngram":
        _refuse(config, ("draft_rope", "draft_weights"), "with --drafter ngram, which has no weights")
        return Selected("ngram", "ngram", _draft_tokens(config, None))
    if name == "mtp":
        if not has_mtp_head(target_files, target):
            raise OptionError(f"{target.name} has no MTP head (mtp.* tensors of Qwen3.5); use another --drafter")
        return _mtp(config)
    bundled = name in ("auto", "bundled")
    checkpoint = Checkpoint(BUNDLED_FOLDER if bundled else name)
    recognised = DrafterConfig.recognise("bundled" if bundled else checkpoint.name, checkpoint.config)
    if recognised.method == "model":
        _refuse(config, ("draft_rope",), "with a language model as the drafter, whose architecture sets the layout")
        model = checkpoint, TargetSpec.read(checkpoint)
        return Selected(recognised.name, "model", _draft_tokens(config, None), model=model)
    try:
        features = FeatureCheckpoint.read(checkpoint, recognised, target)
    except DrafterMismatchError:
        if name == "auto" and has_mtp_head(target_files, target):
            return _mtp(config)
        if name != "auto" or not or_plain:
            raise
        unfit = f"no bundled drafter fits {target.name}"
        _refuse(config, ("draft_tokens", "draft_rope", "draft_weights"), f"as {unfit}; name one with --drafter")
        _log.warning("%s, so decoding is plain; try --drafter ngram, or `foredraft train`", unfit)
        return None
    return Selected(recognised.name, recognised.method, _draft_tokens(config, features.spec.trained_tokens), features)


def _mtp(config: EngineConfig) -> Selected:
    _refuse(config, ("draft_rope",), "with the MTP head, which has its target's layout")
    return Selected("mtp", "mtp", _draft_tokens(config, None))


def _refuse(config: EngineConfig, options: tuple[str, ...], reason: str) -> None:
    if given := [flag(option) for option in options if getattr(config, option) != "auto"]:
        raise OptionError(f"{' and '.join(given)} cannot be used {reason}")


def _draft_tokens(config: EngineConfig, trained: int | None) -> int:
    count = (
        min(AUTO_DRAFT_TOKENS, trained or AUTO_DRAFT_TOKENS) if config.draft_tokens == "auto" else config.draft_tokens
    )
    if count >= config.max_num_batched_tokens:
        raise OptionError(
            f"a draft of {count} needs passes of {count + 1} rows, but --max-num-batched-tokens is "
            f"{config.max_num_batched_tokens}; raise it, lower --draft-tokens, or use --drafter none"
        )
    if trained and count > trained:
        _log.warning("the drafter was trained for %d tokens; later ones will seldom be accepted", trained)
    return count
