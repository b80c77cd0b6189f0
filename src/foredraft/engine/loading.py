"""Builds an engine from its options."""

from dataclasses import dataclass

import torch

from foredraft.config import EngineConfig
from foredraft.drafters.protocol import Drafter
from foredraft.drafters.selection import select_drafter
from foredraft.engine.core import Engine
from foredraft.engine.limits import Limits, wanted_length
from foredraft.memory import trim_heap
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.spec import TargetSpec
from foredraft.models.target import Target
from foredraft.models.tokenizer import Tokenizer
from foredraft.ops import create_ops


@dataclass(frozen=True)
class Loaded:
    """What the options came to."""

    config: EngineConfig
    target: Target
    tokenizer: Tokenizer
    drafter: Drafter | None
    drafter_name: str | None
    draft_tokens: int
    threads: int

    def engine(self, cache_share: float = 1) -> Engine:
        """Engines that live side by side each take a share of the cache's budget."""
        page_bytes = self.target.cache_shape.page_bytes + (self.drafter.cache_shape.page_bytes if self.drafter else 0)
        limits = Limits.settle(self.config, self.target.spec, page_bytes, self.draft_tokens, cache_share)
        return Engine(self.target, self.tokenizer, self.drafter, limits)


def load(config: EngineConfig) -> Loaded:
    """Whatever the configs alone can refuse is refused before any weights are read."""
    if config.threads is not None:
        torch.set_num_threads(config.threads)  # PyTorch and the kernels share one pool
    threads = torch.get_num_threads()
    ops = create_ops(config.backend, threads)
    checkpoint = Checkpoint(config.model)
    spec = TargetSpec.read(checkpoint)
    wanted_length(config, spec)
    selected = select_drafter(config, spec)
    target = Target(ops, checkpoint, spec, config.weights)
    tokenizer = Tokenizer(checkpoint)
    drafter = selected.load(target, config.draft_weights) if selected else None
    trim_heap()
    name, draft_tokens = (selected.name, selected.draft_tokens) if selected else (None, 0)
    return Loaded(config, target, tokenizer, drafter, name, draft_tokens, threads)
