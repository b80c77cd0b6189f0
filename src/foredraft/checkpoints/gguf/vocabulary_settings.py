"""What a GGUF model says about conversations: its templates, its end tokens and how to sample."""

import logging
from collections.abc import Mapping
from typing import Any

from foredraft.checkpoints.gguf.metadata import Metadata
from foredraft.checkpoints.gguf.model import GgufModel
from foredraft.checkpoints.gguf.vocabulary import token_id

_log = logging.getLogger(__name__)

_TEMPLATE = "tokenizer.chat_template"
_SAMPLING = "general.sampling."
_FILE_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_OLLAMA_NAMES = {"repeat_penalty": "repetition_penalty"}
_SAME_NAMES = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
# A model may have several end tokens, but the converter keeps one.
_TURN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("</s>", "<eos>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"),
)


def chat_templates(keys: Metadata) -> str | dict[str, str] | None:
    """By name, if there are several."""
    named = {
        key.removeprefix(f"{_TEMPLATE}."): keys.needed(key, str) for key in keys if key.startswith(f"{_TEMPLATE}.")
    }
    default = keys.optional(_TEMPLATE, str)
    return named | {"default": default} if named and default else named or default


def end_tokens(model: GgufModel, controls: Mapping[str, int]) -> frozenset[int]:
    """`controls` are the special tokens, by their spelling."""
    ends = {*_TURN_ENDS, *_stop_strings(model)}
    if "<|return|>" in controls:  # gpt-oss ends its reasoning with the other, and goes on
        ends.remove("<|end|>")
    declared = [token_id(model.metadata, role) for role in ("eos", "eot", "eom")]
    declared += model.metadata.listed("tokenizer.ggml.eos_token_ids", int) or []  # of Ollama's converter
    if others := [stop for stop in _stop_strings(model) if stop not in controls]:
        _log.warning("Ollama also stops this model at %s; pass that as stop if you need it", str(others)[1:-1])
    found = [controls.get(spelling) for spelling in ends]
    return frozenset(token for token in (*declared, *found) if token is not None and token >= 0)


def sampling(model: GgufModel) -> dict[str, Any]:
    """Under the names of `generation_config.json`. Ollama's parameters count above the file's."""
    stated = {key.removeprefix(_SAMPLING): model.metadata[key] for key in model.metadata if key.startswith(_SAMPLING)}
    parameters = {name: value for name, value in model.source.parameters.items() if name != "stop"}
    defaults: dict[str, Any] = {}
    unused = []
    for values, names in ((stated, _SAME_NAMES | _FILE_NAMES), (parameters, _SAME_NAMES | _OLLAMA_NAMES)):
        defaults |= {names[name]: value for name, value in values.items() if name in names}
        unused += [name for name, value in values.items() if name not in names and value]
    if unused:
        _log.warning("these defaults of the model are not applied: %s", ", ".join(map(repr, unused)))
    return defaults


def _stop_strings(model: GgufModel) -> list[str]:
    stops = model.source.parameters.get("stop") or []
    return list(map(str, stops)) if isinstance(stops, list) else [str(stops)]
