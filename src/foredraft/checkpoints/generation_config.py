"""How a model asks to be decoded."""

from typing import Any

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.gguf import vocabulary_settings
from foredraft.core.errors import CheckpointError, OptionError
from foredraft.core.request import MODEL_DEFAULTS, SamplingParams

_FILE = "generation_config.json"


def end_tokens(checkpoint: Checkpoint, tokenizer_end: int | None) -> frozenset[int]:
    """The generation config's, or else the config's; and the tokenizer's, which chat templates end a turn with."""
    declared = (checkpoint.read_json(_FILE) or {}).get("eos_token_id")
    if declared is None:
        checkpoint.warn_if_unreachable(_FILE)
        declared = {**(checkpoint.config.get("text_config") or {}), **checkpoint.config}.get("eos_token_id")
    tokens = [*(declared if isinstance(declared, list) else [declared]), tokenizer_end]
    if not all(token is None or type(token) is int for token in tokens):
        raise CheckpointError(f"eos_token_id of {checkpoint.name} must be a token id or a list, not {declared!r}")
    return frozenset(token for token in tokens if token is not None)


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Empty for a model that asks for nothing."""
    declared = checkpoint.read_json(_FILE)  # beside a GGUF, an adapter's
    if declared is None:
        declared = vocabulary_settings.sampling(checkpoint.gguf) if checkpoint.gguf else {}
    defaults = {name: declared[name] for name in MODEL_DEFAULTS if declared.get(name) is not None}
    if declared.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    elif declared.get("do_sample") is False:  # transformers used to save its own defaults beside it
        defaults = {name: value for name, value in defaults.items() if name == "repetition_penalty"}
    if defaults.get("top_p") == 0:
        defaults |= {"top_p": 1.0, "top_k": 1}
    try:
        SamplingParams(**defaults)
    except OptionError as error:
        source = "the sampling defaults" if checkpoint.gguf else _FILE
        raise CheckpointError(f"in {source} of {checkpoint.name}, {error}; correct the file") from None
    return defaults
