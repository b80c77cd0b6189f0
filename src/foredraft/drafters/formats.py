"""Recognises a drafter's method and format from its config, and finds each key where that format keeps it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from foredraft.drafters.config_keys import NESTS, SPECULATORS_LAYERS, check_outline, check_values
from foredraft.errors import CheckpointError
from foredraft.models import configs
from foredraft.models.spec import ARCHITECTURES

DFLASH_ARCHITECTURE = "DFlashDraftModel"
FORMAT_VERSION = 1
"""Of the folders that our trainer writes, under `foredraft.format_version` in their config."""

_BLOCK_TAPS, _EAGLE_TAPS = "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class DrafterConfig:
    name: str
    method: str  # dflash, dflash2, dspark, eagle3 or model
    fields: Mapping[str, Any]  # config.json
    taps_key: str = "target_layer_ids"
    tap_offset: int = 1  # a listed id plus this is the layer that the tapped state enters

    @classmethod
    def recognise(cls, name: str, fields: Mapping[str, Any]) -> "DrafterConfig":
        with configs.reading_config(name):
            check_outline(fields)
            version = (fields.get("foredraft") or {}).get("format_version", FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise CheckpointError(f"it has format version {version!r}, not {FORMAT_VERSION}; upgrade Foredraft")
            config = cls._recognise(name, fields)
            if config.method != "model":
                check_values(fields)
            return config

    @classmethod
    def _recognise(cls, name: str, fields: Mapping[str, Any]) -> "DrafterConfig":
        if (method := fields.get("speculators_model_type")) is not None:
            if method not in ("dflash", "dflash2", "dspark", "eagle3"):
                raise CheckpointError(
                    f"the method {method!r} is not supported; speculators_model_type must be dflash, dflash2, dspark "
                    "or eagle3"
                )
            if fields.get(SPECULATORS_LAYERS) is None:
                raise CheckpointError(f"config.json has a speculators_model_type, so it needs a {SPECULATORS_LAYERS}")
            return cls(name, method, fields, _EAGLE_TAPS if method == "eagle3" else _BLOCK_TAPS, 0)
        architecture = (fields.get("architectures") or ["unnamed"])[0]
        if architecture == "DFlash2DraftModel":
            return cls(name, "dflash2", fields)
        if architecture in ("Qwen3DSparkModel", "DSparkDraftModel") or "markov_rank" in cls(name, "", fields).keys:
            return cls(name, "dspark", fields)
        if architecture == DFLASH_ARCHITECTURE:
            return cls(name, "dflash", fields)
        if architecture == "Qwen3Eagle3Model":
            return cls(name, "eagle3", fields)
        one_layer = fields.get("model_type") == "llama" and fields.get("num_hidden_layers") == 1
        if architecture == "LlamaForCausalLMEagle3" or (one_layer and "draft_vocab_size" in fields):
            return cls(name, "eagle3", fields, _EAGLE_TAPS, 0)
        if architecture in ARCHITECTURES:
            return cls(name, "model", fields)
        raise CheckpointError(
            f"the architecture {architecture} is neither a supported drafter nor a supported model; "
            "check architectures in config.json"
        )

    @property
    def speculators(self) -> bool:
        return self.fields.get("speculators_model_type") is not None

    @property
    def layers(self) -> Mapping[str, Any]:
        """The transformers config of its layers."""
        return dict(self.fields[SPECULATORS_LAYERS]) if self.speculators else self.fields

    @cached_property
    def nested(self) -> dict[str, Any]:
        return {key: value for nest in NESTS for key, value in (self.fields.get(nest) or {}).items()}

    @cached_property
    def keys(self) -> dict[str, Any]:
        """Every key that has a value, from wherever it stands. A nested one wins."""
        sources = (self.layers, self.fields, self.nested)
        return {key: value for source in sources for key, value in source.items() if value is not None}

    def path_of(self, key: str) -> tuple[str, ...]:
        """Where in config.json to set a key so that it takes effect."""
        if key == "rope_theta":
            outer = (SPECULATORS_LAYERS,) if self.speculators else ()
            return (*outer, *(["rope_parameters"] if key in (self.layers.get("rope_parameters") or ()) else []), key)
        return (*[nest for nest in NESTS if key in (self.fields.get(nest) or ())][-1:], key)

    def with_key(self, key: str, value: object) -> "DrafterConfig":
        fields = holder = copy.deepcopy(dict(self.fields))
        for step in self.path_of(key)[:-1]:
            holder = holder[step]
        holder[key] = value
        return replace(self, fields=fields)
