"""From the `--drafter` option to a recognised drafter that fits the target."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.config import EngineConfig, Name, flag
from foredraft.core.errors import CheckpointError, DrafterMismatchError, OptionError
from foredraft.drafters.formats import DrafterConfig
from foredraft.drafters.layout import INTERLEAVED
from foredraft.drafters.method import KeywordMethod
from foredraft.drafters.methods import FEATURE_METHODS, SMALL_MODEL, keyword_method, recognise
from foredraft.drafters.mtp import has_mtp_head, separate_head
from foredraft.drafters.protocol import Drafter
from foredraft.drafters.published import published_for, require_at_hand
from foredraft.drafters.shelf import Shelf
from foredraft.drafters.small_model import SmallModelDrafter, check_vocabulary
from foredraft.drafters.spec import FeatureSpec
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec

_log = logging.getLogger(__name__)

BUNDLED_FOLDER = Path(__file__).parent / "bundled" / "smollm2-360m-instruct"

AUTO_DRAFT_TOKENS = 3
"""The chain that stands in where `auto` cannot mean a tree: under the ratio rule, and in the doctor's trials."""

PASSED_OVER = "--drafter auto does without %s: %s"


class Origin(Enum):
    """How a drafter came to be selected. All but the first are `auto`'s finds."""

    NAMED = auto()
    TRAINED = auto()
    MTP = auto()
    PUBLISHED = auto()
    FITTED = auto()
    BUNDLED = auto()
    LOOKUP = auto()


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
    origin: Origin = Origin.NAMED
    instead: Callable[[], list["Selected"]] | None = None  # what `auto` comes to if only the drafter's config fits

    @property
    def may_be_narrow(self) -> bool:
        """One that `auto` offers knows the built-in prompts' kind of text. A user's own may know only its own."""
        if self.features is None or self.features.checkpoint.folder == BUNDLED_FOLDER:
            return False
        return self.origin in (Origin.NAMED, Origin.TRAINED)

    def is_in_doubt(self, model: str) -> bool:
        """Whether it may have been made for another model of this shape. A fingerprint says more than a name."""
        if self.features is None or self.origin in (Origin.TRAINED, Origin.FITTED):
            return False
        return self.origin is Origin.PUBLISHED or self.features.config.record.names_another(model)

    def load(self, target: Target, tokenizer: Tokenizer, precision: str, layout: str | None) -> Drafter:
        if self.features:
            return self.features.load(target, precision, layout)
        if self.keyword:
            return self.keyword.load(target, precision)
        assert self.model is not None
        check_vocabulary(*self.model, target.spec, tokenizer)
        return SmallModelDrafter(*self.model, target, precision)


def select_drafters(
    config: EngineConfig,
    target_files: Checkpoint,
    target: TargetSpec,
    *,
    or_lookup: bool = True,
    shelf: Shelf | None = None,
) -> list[Selected]:
    """Without `or_lookup`, it is an error when `auto` finds no drafter with weights."""
    names = config.drafter_names
    if names == ["none"]:
        _refuse(config, ("draft_tokens", "draft_rope", "draft_weights"), "with --drafter none; name a drafter")
        return []
    if names == ["auto"]:
        selection = _automatic(config, target_files, target, or_lookup, _candidates(target_files, target, shelf))
        if not selection:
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


def _candidates(target_files: Checkpoint, target: TargetSpec, shelf: Shelf | None) -> list[tuple[Origin, Name]]:
    """What `auto` tries, in order."""
    found: list[tuple[Origin, Name]] = [(Origin.TRAINED, folder) for folder in (shelf.trained() if shelf else ())]
    if has_mtp_head(target_files, target):
        found.append((Origin.MTP, "mtp"))
    if published := published_for(target.name):
        found.append((Origin.PUBLISHED, published))
    if shelf and shelf.has_fitted:
        found.append((Origin.FITTED, shelf.fitted))
    return [*found, (Origin.BUNDLED, "bundled")]


def _automatic(
    config: EngineConfig,
    target_files: Checkpoint,
    target: TargetSpec,
    or_lookup: bool,
    candidates: Sequence[tuple[Origin, Name]],
) -> list[Selected]:
    """The first candidate whose config fits. The table is added to a tree; a fixed chain has no room for it."""
    lookup = replace(_named("table", config, target_files, target), origin=Origin.LOOKUP)
    for number, (origin, name) in enumerate(candidates):
        try:
            if origin is Origin.PUBLISHED:
                require_at_hand(str(name), target_files)
            selected = replace(_named(name, config, target_files, target), origin=origin)
        except CheckpointError as error:
            if origin is not Origin.BUNDLED:
                _log.warning(PASSED_OVER, name, error)
            elif not (or_lookup and isinstance(error, DrafterMismatchError)):
                raise
            continue
        if selected.features:
            instead = partial(_automatic, config, target_files, target, True, candidates[number + 1 :])
            selected = replace(selected, instead=instead)
        if origin in (Origin.TRAINED, Origin.FITTED):  # a server tells its clients the name
            selected = replace(selected, name=origin.name.lower())
        return [selected, lookup] if config.planned else [selected]
    unfit = f"no bundled drafter fits {target.name}"
    _refuse(config, ("draft_rope", "draft_weights"), f"as {unfit}; name one with --drafter")
    drafts = config.planned or config.draft_tokens != "auto"  # a chain that nobody asked for may not pay
    outcome = "only the table drafts" if drafts else "decoding is plain"
    _log.warning("%s, so %s until one is fitted to it; `foredraft train --minutes 5` does that", unfit, outcome)
    return [lookup] if drafts else []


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
