"""The engine's sizes, settled from the options, the model and the free memory."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from foredraft.cache.budget import Footprint
from foredraft.cache.shapes import CacheShape
from foredraft.cache.window import USUAL_STEP_ROWS, frames_for, frames_for_chunks
from foredraft.checkpoints.weights import weight_bytes
from foredraft.core.batch import PAGE_SIZE, pages_for
from foredraft.core.config import EngineConfig
from foredraft.core.errors import InsufficientMemoryError, OptionError, PromptError, PromptTooLongError
from foredraft.core.memory import format_bytes
from foredraft.core.request import SamplingParams
from foredraft.ops.device import HOST, free_bytes
from foredraft.ops.formats import Format
from foredraft.ops.protocol import MOST_REPLAY_BYTES
from foredraft.target.spec import TargetSpec
from foredraft.vision.tower import tower_shapes

_log = logging.getLogger(__name__)

_CACHE_SHARE_OF_FREE_MEMORY = 0.6
_CACHE_SHARE_OF_A_GPU = 0.9  # of what `_working_bytes` leaves
_MOST_MPS_BYTES = 2**31 - 1  # its pool is one tensor, in memory that the system shares
_COPIES_SHARE_OF_A_GPU = 0.1  # for the prefix cache's recurrent states, which lie outside the pool
_IDLE_FRAMES_SHARE_OF_CACHE = 0.25
_PREFIX_SHARE_OF_WEIGHTS = 0.25
_MOST_PREFIX_SHARE_OF_CACHE = 0.5  # recurrent states lie outside the pool, and must fit beside a full one
_LEAST_PREFIX_BYTES = 192_000_000


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_rows: int
    draft_tokens: int
    num_pages: int
    max_images: int
    max_image_pixels: int
    image_max_tokens: int
    prefix_cache_bytes: int
    prefix_growth_bytes: int = 0  # the most that long conversations may add to that
    frames: Mapping[int, int] = field(default_factory=dict)  # by window: for the sliding layers of one model
    planned: bool = False  # whether a planner sizes the drafts, and not `draft_tokens`

    @classmethod
    def settle(
        cls,
        config: EngineConfig,
        spec: TargetSpec,
        target: CacheShape,
        drafters: Sequence[CacheShape],
        draft_tokens: int,
        cache_share: float,
        device: torch.device = HOST,
    ) -> "Limits":
        """Call it with the weights loaded. The sizes are one rank's, and ranks on CPUs share the free memory."""
        length = wanted_length(config, spec)
        on_host = device == HOST
        free = free_bytes(device) // (config.tensor_parallel_size if on_host else 1)
        usual = free * _CACHE_SHARE_OF_FREE_MEMORY
        if not on_host:
            share = _CACHE_SHARE_OF_A_GPU - _COPIES_SHARE_OF_A_GPU * bool(target.recurrent)
            usual = share * max(free / 4, free - _working_bytes(config, spec))
            usual = min(usual, _MOST_MPS_BYTES) if device.type == "mps" else usual
        budget = int(cache_share * (config.kv_cache_memory_bytes or usual))
        footprint = Footprint([target, *drafters], config.max_num_batched_tokens)
        seat_bytes = footprint.seat_bytes
        seats = config.max_num_seqs
        # A context that nobody asked for may take only half, so that several requests can still run together.
        context_bytes = footprint.least_bytes(pages_for(length))
        context_share = 1 if config.max_model_len else 0.5
        if seat_bytes:
            seats = _seats(seats, seat_bytes, budget, min(context_bytes, int(budget * context_share)))
        prefix_bytes = config.prefix_cache_bytes
        if prefix_bytes is None and not on_host:  # the pool is taken whole, so idle pages cost nothing
            prefix_bytes = min(budget, int(cache_share * free * _COPIES_SHARE_OF_A_GPU)) if seat_bytes else budget
        growth_bytes = 0
        if prefix_bytes is None:
            number_bytes = max(target.dtype.itemsize, torch.bfloat16.itemsize)  # an 8-bit cache shrinks no weight
            model_bytes = sum(map(math.prod, spec.tensor_shapes(own_head=False).values())) * number_bytes
            prefix_bytes = min(budget, max(_LEAST_PREFIX_BYTES, int(model_bytes * _PREFIX_SHARE_OF_WEIGHTS)))
            growth_bytes = max(0, int(budget * _MOST_PREFIX_SHARE_OF_CACHE) - prefix_bytes)
        for_pages = budget - seats * seat_bytes
        first_pages = min(pages_for(length), int(for_pages * context_share) // max(1, footprint.page_bytes))
        num_idle_pages = prefix_bytes // max(1, footprint.page_bytes or footprint.frame_bytes)
        num_pages, frames = footprint.divide(
            for_pages,
            first_pages=first_pages,
            most_pages=min(seats * pages_for(length) + num_idle_pages, budget),
            seats=seats,
            idle_bytes=min(prefix_bytes, int(budget * _IDLE_FRAMES_SHARE_OF_CACHE)),
        )
        if footprint.bytes(num_pages, frames) + seats * seat_bytes > free:
            raise InsufficientMemoryError(
                f"--kv-cache-memory-bytes asks for {format_bytes(budget)}, but {format_bytes(free)} is free; lower it"
            )
        if num_pages < pages_for(length):
            shortage = (
                f"a context of {length} tokens needs {format_bytes(context_bytes)} of KV cache, "
                f"but there is memory for {format_bytes(for_pages)}"
            )
            if config.max_model_len is not None or num_pages == 0:
                raise InsufficientMemoryError(f"{shortage}; lower --max-model-len or raise --kv-cache-memory-bytes")
            length = num_pages * PAGE_SIZE
            _log.warning("%s; limiting the context to %d tokens", shortage, length)
        return cls(
            max_model_len=length,
            max_num_seqs=seats,
            max_rows=config.max_num_batched_tokens,
            draft_tokens=draft_tokens,
            num_pages=num_pages,
            max_images=config.max_images,
            max_image_pixels=config.max_image_pixels,
            image_max_tokens=config.image_max_tokens,
            prefix_cache_bytes=prefix_bytes,
            prefix_growth_bytes=growth_bytes,
            frames=frames,
        )

    def num_frames(self, shape: CacheShape) -> int:
        """For a model's sliding layers."""
        window = shape.widest_window
        return 0 if window is None else min(self.num_pages, self.frames.get(window, self.num_pages))

    def num_together(self, length: int) -> int:
        """How many requests of this length can run side by side."""
        counts = [self.max_num_seqs, self.num_pages // pages_for(length)]
        for window, num_frames in self.frames.items():
            if num_frames < self.num_pages:
                claim = min(pages_for(length), frames_for(window, USUAL_STEP_ROWS))
                counts.append(max(1, (num_frames - frames_for_chunks(self.max_rows)) // claim))
        return min(counts)

    def cache_bytes(self, shape: CacheShape) -> int:
        """Of a model's cache when it is full."""
        pages = self.num_pages * shape.full_page_bytes + self.num_frames(shape) * shape.sliding_page_bytes
        return pages + self.max_num_seqs * shape.seat_bytes

    def max_length(self, num_prompt_tokens: int, params: SamplingParams) -> int:
        return min(self.max_model_len, num_prompt_tokens + (params.max_tokens or self.max_model_len))

    def check_two_way_image(self, num_rows: int) -> None:
        if num_rows > self.max_rows:
            raise PromptError(
                f"this model reads an image's {num_rows} tokens in one pass, but a pass has {self.max_rows}; "
                "raise --max-num-batched-tokens"
            )

    def check_prompt_length(self, num_tokens: int, *, exact: bool = True) -> None:
        if num_tokens == 0:
            raise PromptError("the prompt is empty; give at least one token")
        if num_tokens >= self.max_model_len:
            raise PromptTooLongError(
                f"the prompt is too long: it has {'' if exact else 'at least '}{num_tokens} tokens, and prompt and "
                f"reply must fit in {self.max_model_len} (--max-model-len); shorten it"
            )


def _working_bytes(config: EngineConfig, spec: TargetSpec) -> int:
    """What a GPU will need beside the weights and the pool: logits and their copies, graphs, and a vision tower."""
    logits = 3 * config.max_num_batched_tokens * spec.vocab_size * torch.float32.itemsize
    tower = 2 * weight_bytes(tower_shapes(spec.name, spec.vision), Format.FP32) if spec.vision else 0
    return logits + MOST_REPLAY_BYTES * (2 if spec.outline.cache_shape(Format.FP32).recurrent else 1) + tower


def _seats(wanted: int, seat_bytes: int, budget: int, for_pages: int) -> int:
    """How many requests' recurrent states fit beside the pages."""
    need = f"a running request needs {format_bytes(seat_bytes)} of recurrent state"
    if seat_bytes > budget:
        raise InsufficientMemoryError(
            f"{need}, but there is memory for {format_bytes(budget)}; raise --kv-cache-memory-bytes"
        )
    seats = min(wanted, max(1, (budget - for_pages) // seat_bytes))
    if seats < wanted:
        _log.warning("%s, so %d will run together and not %d (--max-num-seqs)", need, seats, wanted)
    return seats


def wanted_length(config: EngineConfig, spec: TargetSpec) -> int:
    if config.max_model_len is not None and config.max_model_len > spec.context_length:
        raise OptionError(
            f"--max-model-len {config.max_model_len} is more than the {spec.context_length} tokens that {spec.name} "
            "can read; lower it"
        )
    return config.max_model_len or spec.context_length
