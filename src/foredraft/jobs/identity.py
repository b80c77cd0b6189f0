"""All that decides a job's replies, as digests under names that a refusal can show. No user's text is stored."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from foredraft.core.config import EngineConfig, flag
from foredraft.core.request import SamplingParams

if TYPE_CHECKING:
    from foredraft.engine.core import Engine

_DECIDING = ("weights", "kv_cache_dtype", "backend", "tensor_parallel_size", "max_model_len", "verify", "reasoning")
_DECIDING_PROMPTS = ("chat_template_kwargs", "mmproj", "max_images", "max_image_pixels", "image_max_tokens")
_DECIDING_UNDER_REJECTION = ("drafter", "draft_tokens", "draft_weights", "draft_rope")


def digests(parts: Mapping[str, object]) -> dict[str, str]:
    return {name: hashlib.sha256(json.dumps(part, default=str).encode()).hexdigest() for name, part in parts.items()}


def of_config(config: EngineConfig) -> dict[str, str]:
    names = [*_DECIDING, *_DECIDING_PROMPTS, *(_DECIDING_UNDER_REJECTION if config.verify == "rejection" else ())]
    return digests({flag(name): getattr(config, name) for name in names})


def of_engine(engine: "Engine", params: SamplingParams) -> dict[str, str]:
    """The model is known by its content, since a name may pass to another."""
    from foredraft.engine.audition import sampled_digest

    weights, tokenizer = engine.target.weights, engine.tokenizer
    adapter = weights.checkpoint.adapter
    model = [sampled_digest(weights.files), weights.checkpoint.config, tokenizer.template.source]
    return digests(
        {
            "the model": [*model, sorted(tokenizer.end_tokens)],
            "--lora": adapter and sampled_digest([adapter.path]),
            **{flag(name): value for name, value in asdict(engine.with_defaults(params)).items()},
        }
    )
