"""Builds an engine from its options."""

import logging
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from foredraft.cache.shapes import CacheShape
from foredraft.checkpoints.lora.opening import open_target
from foredraft.checkpoints.packed_cache import code_hash
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.checkpoints.weights import Weights
from foredraft.core.cache_entries import listed_name
from foredraft.core.config import EngineConfig
from foredraft.core.cores import usable_cores
from foredraft.core.errors import CheckpointError, InsufficientMemoryError, OptionError
from foredraft.core.memory import trim_heap
from foredraft.core.processor import processor_name
from foredraft.drafters.dflash.drafter import DFlashDrafter
from foredraft.drafters.layout import Layout
from foredraft.drafters.protocol import Drafter, Learner
from foredraft.drafters.selection import PASSED_OVER, Origin, Selected, select_drafters
from foredraft.drafters.shelf import Shelf, known_models
from foredraft.engine.audition import Audition
from foredraft.engine.core import Engine
from foredraft.engine.limits import Limits, wanted_length
from foredraft.engine.planning.memory import PlanMemory
from foredraft.ops import create_ops
from foredraft.ranks.leader import Leader
from foredraft.target.decoder import Target, require_least_memory
from foredraft.target.spec import TargetSpec

_log = logging.getLogger(__name__)

LEAST_REMEMBERED_BYTES = 64 << 20
"""A smaller model's passes take too little time for a planner's first ones to matter."""

_AUDITION_CONTEXT = 256
_NO_SIGN_OF_FIT = (
    "the drafter %s gains nothing for %s on the built-in prompts; %s, or try it on your text with "
    "`foredraft doctor --prompts FILE`"
)


@dataclass(frozen=True)
class Loaded:
    """What the options came to."""

    config: EngineConfig
    target: Target
    tokenizer: Tokenizer
    threads: int
    drafters: Sequence[Drafter] = ()
    drafter_name: str | None = None
    draft_tokens: int = 0  # of a fixed chain
    planned: bool = False
    layout: Layout | None = None  # of the first drafter
    selected: Selected | None = None  # the first drafter, with the taps that it was loaded with
    reserved: Sequence[CacheShape] = ()  # of drafters that the engine may be given later
    remembers: bool = True  # whether a planner starts from what earlier runs have learned, and adds to it

    def limits(self, cache_share: float = 1) -> Limits:
        target = self.target.cache_shape
        drafters = [*(drafter.cache_shape for drafter in self.drafters), *self.reserved]
        limits = Limits.settle(
            self.config, self.target.spec, target, drafters, self.draft_tokens, cache_share, self.target.ops.device
        )
        return replace(limits, planned=self.planned)

    def engine(self, cache_share: float = 1) -> Engine:
        """Engines that live side by side each take a share of the cache's budget, and need drafters of their own."""
        coupled = self.config.verify == "coupled"
        engine = Engine(self.target, self.tokenizer, self.drafters, self.limits(cache_share), coupled=coupled)
        self.remember_plans(engine)
        return engine

    def remember_plans(self, engine: Engine) -> None:
        """For an engine that has just been given these drafters."""
        planner = engine.drafting.planner
        if planner and self.drafters and self.remembers and self.target.weight_bytes >= LEAST_REMEMBERED_BYTES:
            engine.drafting.memory = PlanMemory(planner, self._setting(), self.target.spec.name)

    def _setting(self) -> object:
        """All that decides what passes and drafts cost, and what drafts earn."""
        target = self.target
        machine = [processor_name(), self.threads, target.group.size, target.ops.description, code_hash()]
        model = [listed_name(target.spec.name), str(target.formats), str(target.cache_shape), str(self.config.lora)]
        record = self.selected and self.selected.features and self.selected.features.config.fields
        drafters = [self.drafter_name, str(record), self.draft_precision, [each.max_depth for each in self.drafters]]
        return [machine, model, drafters]

    @property
    def draft_precision(self) -> str:
        return self.target.ops.draft_precision if self.config.draft_weights == "auto" else self.config.draft_weights

    def uncached(self) -> "Loaded":
        """For those who must see, or time, every row of every prompt, and owe nothing to an earlier run."""
        return replace(self, config=replace(self.config, prefix_cache_bytes=0), remembers=False)

    def with_drafters(self, selection: Sequence[Selected], *, check_fit: bool = True) -> "Loaded":
        """Without `check_fit`, a drafter whose record names another model is taken on trust."""
        if not selection:
            return self
        try:
            return self._with_settled(selection, check_fit)
        except (CheckpointError, InsufficientMemoryError) as error:
            if not (check_fit and (instead := selection[0].instead)):
                raise
            _log.warning(PASSED_OVER, selection[0].name, error)
        return self.with_drafters(instead())

    def _with_settled(self, selection: Sequence[Selected], check_fit: bool) -> "Loaded":
        settled, layouts = [], []
        for selected in selection:
            layout = None
            if selected.features:
                audition = self._audition(selected)
                layout = audition.layout(self.config.draft_rope)
                features = audition.with_settled_taps(layout.name)
                if check_fit and not audition.fits(features, layout.name):
                    if selected.instead:
                        if selected.origin is Origin.PUBLISHED:
                            _log.warning(PASSED_OVER, selected.name, "it gains nothing on the built-in prompts")
                        return self.with_drafters(selected.instead())
                    _log.warning(_NO_SIGN_OF_FIT, selected.name, self.target.spec.name, features.config.record.advice)
                selected = replace(selected, features=features)
            settled.append(selected)
            layouts.append(layout)
        drafters = [
            selected.load(self.target, self.tokenizer, self.draft_precision, layout.name if layout else None)
            for selected, layout in zip(settled, layouts, strict=True)
        ]
        trim_heap()
        return replace(
            self,
            drafters=drafters,
            drafter_name=" + ".join(selected.name for selected in settled),
            draft_tokens=settled[0].draft_tokens,
            layout=layouts[0],
            selected=settled[0],
        )

    def layout_of(self, selected: Selected) -> Layout | None:
        return self._audition(selected).layout(self.config.draft_rope) if selected.features else None

    def _audition(self, selected: Selected) -> Audition:
        # Its engine is gone before the user's is made, so the user's sizes need not bind it.
        own = EngineConfig(max_model_len=min(_AUDITION_CONTEXT, self.target.spec.context_length), prefix_cache_bytes=0)
        return Audition(self.target, self.tokenizer, replace(self, config=own).limits, selected, self.draft_precision)


@cache
def _default_threads() -> int:
    """PyTorch's own choice, read before any engine has changed it. It knows no quota, but obeys these variables."""
    is_chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    return torch.get_num_threads() if is_chosen else min(torch.get_num_threads(), usable_cores())


def load(config: EngineConfig) -> Loaded:
    loaded, selection = load_target(config)
    loaded = loaded.with_drafters(selection)
    if config.keep_learned:
        _keep_learned(loaded)
    return loaded


def _keep_learned(loaded: Loaded) -> None:
    learners = [drafter for drafter in loaded.drafters if isinstance(drafter, Learner)]
    config = loaded.config
    may_tune = config.works_while_idle and config.prefix_cache_bytes != 0
    learns_while_idle = may_tune and any(isinstance(each, DFlashDrafter) for each in loaded.drafters)
    if not (learners or learns_while_idle):
        loaded.target.group.close()
        raise OptionError("keep_learned (--keep-learned) needs a drafter that learns; add --drafter table")
    for learner in learners:
        learner.keep()


def load_target(config: EngineConfig, *, or_lookup: bool = True) -> tuple[Loaded, list[Selected]]:
    """Whatever the configs alone can refuse is refused before any weights are read."""
    size, checkpoint = config.tensor_parallel_size, open_target(config)
    default_threads = _default_threads()
    threads = config.threads or default_threads
    spec = TargetSpec.read(checkpoint, config.max_model_len)
    wanted_length(config, spec)
    spec.check_divisible(size)
    torch.set_num_threads(own_threads := max(1, threads // size))  # PyTorch and the kernels share one pool
    ops = create_ops(config.backend, own_threads, 0, size)
    require_least_memory(ops, spec, config.weights, size)
    select = partial(select_drafters, config, checkpoint, spec, or_lookup=or_lookup)
    # Only the loaded target can tell whether it is a model for which the cache has drafters.
    may_be_known = config.drafter_names == ["auto"] and bool(known_models(spec))
    selection = [] if may_be_known else select()
    tokenizer = Tokenizer(
        checkpoint, vision=spec.vision is not None, reasoning=config.reasoning, variables=config.chat_template_kwargs
    )
    if size == 1:
        target = Target(ops, checkpoint, spec, config.weights, kv_cache_dtype=config.kv_cache_dtype)
    else:
        Weights(checkpoint)  # one download, and not one for each rank
        group = Leader(size, "foredraft.engine.rank", (config, own_threads))
        if config.threads is None:
            weakref.finalize(group, torch.set_num_threads, threads)
        try:
            target = Target(ops, checkpoint, spec, config.weights, group, kv_cache_dtype=config.kv_cache_dtype)
            group.gather(ops.device, target.mirrored)
        except BaseException:
            group.close()
            raise
    if may_be_known:
        selection = select(shelf=Shelf.of(target, tokenizer))
    trim_heap()
    return Loaded(config, target, tokenizer, threads, planned=config.planned), selection
