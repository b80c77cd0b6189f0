"""From the `--drafter` option to a recognised drafter that fits the target."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.config import EngineConfig, Name, flag
from foredraft.core.errors import DrafterMismatchError, OptionError
from foredraft.drafters.formats import DrafterConfig
from foredraft.drafters.layout import INTERLEAVED
from foredraft.drafters.method import KeywordMethod
from foredraft.drafters.methods import FEATURE_METHODS, SMALL_MODEL, keyword_method, recognise
from foredraft.drafters.mtp import has_mtp_head, separate_head
from foredraft.drafters.protocol import Drafter
from foredraft.drafters.small_model import SmallModelDrafter, check_vocabulary
from foredraft.drafters.spec import FeatureSpec
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec

_log = logging.getLogger(__name__)

BUNDLED_FOLDER = Path(__file__).parent / "bundled" / "smollm2-360m-instruct"

AUTO_DRAFT_TOKENS = 3
"""The chain that stands in where `auto` cannot mean a tree: under the ratio rule, and in the doctor's trials."""


@dataclass(frozen=True)
class FeatureCheckpoint:
    """A drafter that reads the target's features, as its config describes it."""

    checkpoint: Checkpoint
    config: DrafterConfig
    spec: FeatureSpec

    @classmethod
    def read(cls, checkpoint: Checkpoint, config: DrafterConfig, target: TargetSpec) -> "FeatureCheckpoint":
        return cls(checkpoint, config, FEATURE_METHODS[config.method].read_spec(config, target))

    def with_taps(self, taps: Sequence[int], target: TargetSpec) -> "FeatureCheckpoint":
        return self.read(self.checkpoint, self.config.with_taps(taps), target)

    def load(self, target: Target, precision: str, layout: str | None) -> Drafter:
        spec = replace(self.spec, stack=replace(self.spec.stack, interleaved=layout == INTERLEAVED))
        return FEATURE_METHODS[self.config.method].load(self.checkpoint, spec, target, precision)


@dataclass(frozen=True)
class Selected:
    """Known from configs and tensor names alone, so that a misfit is refused before any weights are downloaded."""

    name: str
    method: str
    draft_tokens: int
    features: FeatureCheckpoint | None = None
    model: tuple[Checkpoint, TargetSpec] | None = None
    keyword: KeywordMethod | None = None
    instead: Callable[[], list["Selected"]] | None = None  # what `auto` comes to if only the drafter's shape fits

    @property
    def may_be_narrow(self) -> bool:
        """The bundled drafter has learned the built-in prompts' kind of text. Any other may know only its own."""
        return self.features is not None and self.features.checkpoint.folder != BUNDLED_FOLDER

    def load(self, target: Target, tokenizer: Tokenizer, precision: str, layout: str | None) -> Drafter:
        if self.features:
            return self.features.load(target, precision, layout)
        if self.keyword:
            return self.keyword.load(target, precision)
        assert self.model is not None
        check_vocabulary(*self.model, target.spec, tokenizer)
        return SmallModelDrafter(*self.model, target, precision)


def select_drafters(
    config: EngineConfig, target_files: Checkpoint, target: TargetSpec, *, or_lookup: bool = True
) -> list[Selected]:
    """Without `or_lookup`, it is an error when `auto` finds no drafter with weights."""
    names = config.drafter_names
    if names == ["none"]:
        _refuse(config, ("draft_tokens", "draft_rope", "draft_weights"), "with --drafter none; name a drafter")
        return []
    if names == ["auto"]:
        if not (selection := _automatic(config, target_files, target, or_lookup)):
            return []
    else:
        selection = [_named(name, config, target_files, target) for name in names]
    if not any(selected.features for selected in selection):
        reason = "a language model, whose architecture sets the layout"
        if keyword := selection[0].keyword:
            reason = "which has its target's layout" if keyword.has_weights else "which has no weights"
        weightless = all(selected.keyword and not selected.keyword.has_weights for selected in selection)
        _refuse(
            config, ("draft_rope", *["draft_weights"] * weightless), f"with --drafter {selection[0].name}, {reason}"
        )
    if not config.planned and (count := sum(each.draft_tokens for each in selection)) >= config.max_num_batched_tokens:
        raise OptionError(
            f"a draft of {count} needs passes of {count + 1} rows, but --max-num-batched-tokens is "
            f"{config.max_num_batched_tokens}; raise it, lower --draft-tokens, or use --drafter none"
        )
    return selection


def _automatic(config: EngineConfig, target_files: Checkpoint, target: TargetSpec, or_lookup: bool) -> list[Selected]:
    """A lookup is added to a tree. A fixed chain has no room for it."""
    lookup = _named("table", config, target_files, target)
    beside = [lookup] if config.planned else []

    def unbundled() -> list[Selected]:
        if has_mtp_head(target_files, target):
            return [_named("mtp", config, target_files, target), *beside]
        unfit = f"no bundled drafter fits {target.name}"
        _refuse(config, ("draft_rope", "draft_weights"), f"as {unfit}; name one with --drafter")
        drafts = config.planned or config.draft_tokens != "auto"  # a chain that nobody asked for may not pay
        outcome = "only the table drafts" if drafts else "decoding is plain"
        _log.warning("%s, so %s; `foredraft train` one", unfit, outcome)
        return [lookup] if drafts else []

    try:
        return [replace(_named("bundled", config, target_files, target), instead=unbundled), *beside]
    except DrafterMismatchError:
        if or_lookup or has_mtp_head(target_files, target):
            return unbundled()
        raise


def _named(name: Name, config: EngineConfig, target_files: Checkpoint, target: TargetSpec) -> Selected:
    if keyword := keyword_method(name):
        if reason := keyword.misfit(target_files, target):
            raise OptionError(f"{target.name} {reason}; use another --drafter")
        return Selected(str(name), str(name), _draft_tokens(config, None), keyword=keyword)
    checkpoint = Checkpoint(BUNDLED_FOLDER if name == "bundled" else name)
    if keyword := separate_head(checkpoint, target):
        return Selected(checkpoint.name, "mtp", _draft_tokens(config, None), keyword=keyword)
    recognised = recognise("bundled" if name == "bundled" else checkpoint.name, checkpoint.config)
    if recognised.method == SMALL_MODEL:
        model = checkpoint, TargetSpec.read(checkpoint, config.max_model_len)
        return Selected(recognised.name, SMALL_MODEL, _draft_tokens(config, None), model=model)
    features = FeatureCheckpoint.read(checkpoint, recognised, target)
    return Selected(recognised.name, recognised.method, _draft_tokens(config, features.spec.trained_tokens), features)


def _refuse(config: EngineConfig, options: tuple[str, ...], reason: str) -> None:
    if given := [flag(option) for option in options if getattr(config, option) != "auto"]:
        raise OptionError(f"{' and '.join(given)} cannot be used {reason}")


def _draft_tokens(config: EngineConfig, trained: int | None) -> int:
    count = (
        min(AUTO_DRAFT_TOKENS, trained or AUTO_DRAFT_TOKENS) if config.draft_tokens == "auto" else config.draft_tokens
    )
    if trained and count > trained:
        _log.warning("the drafter was trained for %d tokens; later ones will seldom be accepted", trained)
    return count
