"""The drafter's shape and the settings that train it. docs/training.md gives the reasons."""

from dataclasses import dataclass
from typing import Any

from foredraft.drafters.formats import DFLASH_ARCHITECTURE, FORMAT_VERSION
from foredraft.models.spec import TargetSpec


@dataclass(frozen=True)
class Recipe:
    reply_share: float = 0.45  # of the time; the rest is for learning
    max_reply_tokens: int = 224

    num_layers: int = 2
    attention_ratio: float = 2 / 3  # of the target's hidden size
    mlp_ratio: float = 1.47
    max_draft_vocab_size: int = 8192

    draft_length_odds: tuple[tuple[int, float], ...] = ((3, 0.75), (5, 0.2), (7, 0.05))
    anchors_per_example: int = 64
    anchors_per_step: int = 384
    position_decay: float = 0.6
    hard_label_share: float = 0.3

    matrix_rate: float = 1.5e-3
    vector_rate: float = 1e-2
    weight_decay: float = 0.3

    @property
    def max_draft_tokens(self) -> int:
        return max(length for length, _ in self.draft_length_odds)


def taps_for(target: TargetSpec) -> list[int]:
    """An early state that names the token, one from the middle, and a late one that foresees the next token."""
    last = target.stack.num_layers - 1
    return sorted({min(2, last), min(round(0.625 * (last + 1)), last), last})


def drafter_config(target: TargetSpec, recipe: Recipe, mask_token: int, draft_vocab_size: int) -> dict[str, Any]:
    """A config.json in z-lab's format. It spells out every key that another engine might have to guess."""
    hidden, head_size = target.stack.hidden_size, min(64, target.stack.head_size)
    heads = max(2, round(recipe.attention_ratio * hidden / head_size))
    return {
        "architectures": [DFLASH_ARCHITECTURE],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": max(1, round(recipe.mlp_ratio * hidden / 32)) * 32,
        "num_hidden_layers": recipe.num_layers,
        "layer_types": ["full_attention"] * recipe.num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head_size,
        "attention_bias": True,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "is_neox_style": True,
        "is_causal": True,
        "max_position_embeddings": target.context_length,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        "num_target_layers": target.stack.num_layers,
        "block_size": recipe.max_draft_tokens + 1,
        "dflash_config": {
            "target_layer_ids": [tap - 1 for tap in taps_for(target)],
            "mask_token_id": mask_token,
            "sample_from_anchor": False,
        },
        "foredraft": {"format_version": FORMAT_VERSION, "target": target.name},
    }
