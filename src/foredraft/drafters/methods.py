"""The drafting methods, and which of them a config.json belongs to."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foredraft.checkpoints import configs
from foredraft.core.config import KEYWORD_METHODS
from foredraft.core.errors import CheckpointError
from foredraft.drafters.config_keys import SPECULATORS_LAYERS, check_outline, check_values
from foredraft.drafters.formats import FORMAT_VERSION, DrafterConfig, TapIds
from foredraft.drafters.method import FeatureMethod, KeywordMethod
from foredraft.target.architecture import architectures, names_a_target

_FILES = ("dflash2", "dspark", "dflash.drafter", "eagle3")  # a variant comes before the method that it extends

SMALL_MODEL = "model"


def _declared_in(file: str) -> Any:
    return importlib.import_module(f"foredraft.drafters.{file}").METHOD


FEATURE_METHODS: dict[str, FeatureMethod] = {method.name: method for method in map(_declared_in, _FILES)}


def keyword_method(name: object) -> KeywordMethod | None:
    return _declared_in(str(name)) if name in KEYWORD_METHODS else None


def recognise(name: str, fields: Mapping[str, Any]) -> DrafterConfig:
    with configs.reading_config(name):
        check_outline(fields)
        version = (fields.get("foredraft") or {}).get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise CheckpointError(f"it has format version {version!r}, not {FORMAT_VERSION}; upgrade Foredraft")
        unknown = DrafterConfig(name, SMALL_MODEL, fields)
        config = _in_speculators_format(unknown) if unknown.speculators else _in_another_format(unknown)
        if config.method != SMALL_MODEL:
            check_values(fields)
        return config


def _in_speculators_format(config: DrafterConfig) -> DrafterConfig:
    if (name := config.fields["speculators_model_type"]) not in (names := sorted(FEATURE_METHODS)):
        raise CheckpointError(
            f"the method {name!r} is not supported; speculators_model_type must be one of {', '.join(names)}"
        )
    if config.fields.get(SPECULATORS_LAYERS) is None:
        raise CheckpointError(f"config.json has a speculators_model_type, so it needs a {SPECULATORS_LAYERS}")
    return replace(config, method=name, tap_ids=TapIds(FEATURE_METHODS[name].speculators_taps_key, 0))


def _in_another_format(config: DrafterConfig) -> DrafterConfig:
    for method in FEATURE_METHODS.values():
        if tap_ids := method.recognise(config):
            return replace(config, method=method.name, tap_ids=tap_ids)
    if not (names_a_target(config.architecture) or _has_only_a_targets_type(config)):
        raise CheckpointError(
            f"the architecture {config.architecture} is neither a supported drafter nor a supported model; "
            "check architectures in config.json"
        )
    return config


def _has_only_a_targets_type(config: DrafterConfig) -> bool:
    """As the config of a GGUF, which names no class."""
    model_type = config.fields.get("model_type")
    return "architectures" not in config.fields and any(
        architecture.model_type == model_type for architecture in architectures(model_type)
    )
