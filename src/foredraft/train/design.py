"""What a drafter is, apart from its weights, and how each format spells that in config.json."""

from dataclasses import dataclass, fields, replace
from typing import Any

from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.fitting import taps_for
from foredraft.core.config import lasting
from foredraft.core.errors import OptionError
from foredraft.drafters.dflash.spec import DFlashSpec, usual_embedding_scale
from foredraft.drafters.dflash2 import DFlash2Spec
from foredraft.drafters.dspark import DSparkSpec
from foredraft.drafters.formats import FORMAT_VERSION, DrafterConfig
from foredraft.drafters.methods import recognise
from foredraft.target.spec import TargetSpec
from foredraft.train.provenance import target_keys

_SPECS: dict[str, type[DFlashSpec]] = {"dflash": DFlashSpec, "dflash2": DFlash2Spec, "dspark": DSparkSpec}
_ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("attention_bias", "hidden_act", "rms_norm_eps", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
)
_SELECTOR_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_HEAD_SIZE = 64
_SPECULATORS_VERSION = "0.9.0"


@dataclass(frozen=True)
class Design:
    """All of it is JSON. The rotary layout is always split-half."""

    method: str
    layers: dict[str, Any]  # a Qwen3 config
    keys: dict[str, Any]  # those that both formats name alike
    taps: list[int]
    causal: list[bool]  # by layer
    own_mask: bool = False  # whether it has an embedding of its own for the mask

    @classmethod
    def new(cls, method: str, target: TargetSpec, recipe: Recipe, mask_token: int) -> "Design":
        hidden = target.hidden_size
        head_size = min(_HEAD_SIZE, target.outline.head_size or _HEAD_SIZE)
        heads = max(2, round(recipe.attention_ratio * hidden / head_size))
        layers = _layers([recipe.window] * recipe.num_layers, head_size, target) | {
            "hidden_size": hidden,
            "intermediate_size": max(1, round(recipe.mlp_ratio * hidden / 32)) * 32,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "attention_bias": False,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "max_position_embeddings": target.context_length,
        }
        # Other engines serve only DSpark from the anchor's own slot, or with a reduced vocabulary.
        is_dspark = method == "dspark"
        keys: dict[str, Any] = {
            "block_size": recipe.max_draft_tokens + (not is_dspark),
            "mask_token_id": mask_token,
            "sample_from_anchor": is_dspark,
            "draft_vocab_size": min(target.vocab_size, recipe.max_draft_vocab_size if is_dspark else target.vocab_size),
        }
        if usual_embedding_scale(target) != 1:  # speculators' format has no scale
            keys["input_embedding_scale"] = 1.0
        if is_dspark:
            keys |= _markov_keys(recipe.rank, recipe.head_type)
        if method == "dflash2":
            group_size = next(size for size in (16, 8, 4, 2, 1) if hidden % size == 0)
            keys |= dict(zip(_SELECTOR_KEYS, (2, group_size, recipe.rank, min(16, target.vocab_size)), strict=True))
        return cls(method, layers, keys, taps_for(target), [True] * recipe.num_layers)

    @classmethod
    def of(cls, config: DrafterConfig, spec: DFlashSpec, target: TargetSpec) -> "Design":
        layers = _layers([mask.window for mask in spec.stack.masks], spec.stack.head_size, target)
        layers |= {key: config.layers[key] for key in _LAYER_KEYS if config.layers.get(key) is not None}
        keys: dict[str, Any] = {
            "block_size": spec.block_size,
            "mask_token_id": spec.mask_token,
            "sample_from_anchor": spec.sample_from_anchor,
            "draft_vocab_size": spec.draft_vocab_size,
        }
        for key in ("input_embedding_scale", "output_multiplier", "final_logit_softcapping", "target_hidden_size"):
            if key in config.keys:
                keys[key] = config.keys[key]
        if usual_embedding_scale(target) != 1:  # the two formats have different defaults
            keys["input_embedding_scale"] = spec.embedding_scale
        if isinstance(spec, DSparkSpec):
            keys |= _markov_keys(spec.rank, spec.head_type)
        if isinstance(spec, DFlash2Spec):
            keys |= {key: getattr(spec, key) for key in _SELECTOR_KEYS}
        return cls(config.method, layers, keys, list(spec.taps), [mask.causal for mask in spec.stack.masks])

    @property
    def is_fitted(self) -> bool:
        """Whether its width and its tables are its own, as fitting leaves them."""
        return "target_hidden_size" in self.keys

    def with_head(self, recipe: Recipe, draft_vocab_size: int) -> "Design":
        """DSpark is DFlash with a head."""
        keys = self.keys | _markov_keys(recipe.rank, recipe.head_type) | {"draft_vocab_size": draft_vocab_size}
        return replace(self, method="dspark", keys=keys)

    def spec(self, target: TargetSpec) -> DFlashSpec:
        spec = _SPECS[self.method].read(recognise("the drafter", self._z_lab(target)), target)
        masks = tuple(replace(mask, causal=causal) for mask, causal in zip(spec.stack.masks, self.causal, strict=True))
        return replace(spec, stack=replace(spec.stack, masks=masks))

    def config(self, format: str, target: TargetSpec) -> dict[str, Any]:
        """It spells out every key that another engine might have to guess."""
        if format == "speculators" and self.own_mask:
            raise OptionError("the speculators format cannot express this drafter's mask embedding; use --format z-lab")
        config = self._speculators(target) if format == "speculators" else self._z_lab(target)
        config["foredraft"] = {"format_version": FORMAT_VERSION, **target_keys(target.name)}
        wanted = self.spec(target)
        read = _SPECS[self.method].read(recognise(format, config), target)
        if format == "speculators":  # it has no keys for these
            read = replace(read, embedding_scale=1, logit_scale=1, logit_cap=None)
        differing = [f.name for f in fields(read) if getattr(read, f.name) != getattr(wanted, f.name)]
        if lost := ["attention masks" if name == "stack" else name for name in differing if name != "rotary"]:
            raise OptionError(f"the {format} format cannot express this drafter's {lost[0]}; use the other --format")
        return config

    def _z_lab(self, target: TargetSpec) -> dict[str, Any]:
        keys = self.keys | {"target_layer_ids": [tap - 1 for tap in self.taps]}
        return {
            "architectures": [_ARCHITECTURES[self.method]],
            **self.layers,
            **keys,  # some engines look for them here, and some in dflash_config
            **({"is_causal": self.causal[0]} if len(set(self.causal)) == 1 else {}),
            "is_neox_style": True,
            "rope_is_neox_style": True,
            "num_target_layers": target.num_layers,
            "dflash_config": keys,
        }

    def _speculators(self, target: TargetSpec) -> dict[str, Any]:
        num_tokens = self.keys["block_size"] - (not self.keys["sample_from_anchor"])
        return {
            "architectures": [_ARCHITECTURES[self.method]],
            "speculators_model_type": self.method,
            "speculators_version": _SPECULATORS_VERSION,
            "speculators_config": {
                "algorithm": self.method,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": num_tokens}],
                "verifier": {"name_or_path": lasting(target.name), "architectures": [target.architecture.name]},
            },
            "transformer_layer_config": self.layers,
            **self.keys,
            "aux_hidden_state_layer_ids": self.taps,
            "sliding_window_non_causal": not any(self.causal),
            "is_neox_style": True,
            "tie_word_embeddings": False,
        }


def _layers(windows: list[int | None], head_size: int, target: TargetSpec) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "num_hidden_layers": len(windows),
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        "use_sliding_window": any(windows),
        "sliding_window": next(filter(None, windows), None),
        "head_dim": head_size,
        "vocab_size": target.vocab_size,
        "tie_word_embeddings": False,
    }


def _markov_keys(rank: int, head_type: str) -> dict[str, Any]:
    return {
        "markov_rank": rank,
        "markov_head_type": head_type,
        "enable_confidence_head": False,
        "confidence_head_with_markov": False,
    }
