"""From `--model` and `--lora` to a base's checkpoint that carries its adapter."""

import logging
import os
import re
import shlex

from foredraft.checkpoints.adapters import CONFIG_FILE, WEIGHT_FILES
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.gguf.finding import find_gguf
from foredraft.checkpoints.lora.adapter import Adapter
from foredraft.checkpoints.lora.gguf import read_gguf
from foredraft.checkpoints.lora.peft import read_peft
from foredraft.checkpoints.lora.peft_config import PeftConfig, read_peft_config
from foredraft.core.config import EngineConfig, Name, lasting
from foredraft.core.errors import CheckpointError, OptionError

_log = logging.getLogger(__name__)

_USUAL_REVISIONS = (None, "", "main", "unsloth")  # Unsloth used to sign its adapters there
_QUANTISED_ENDING = re.compile(r"(-unsloth)?-bnb-[48]bit$")


def open_target(config: EngineConfig) -> Checkpoint:
    named = Checkpoint(config.model, may_hold_adapter=True)
    layers = named.gguf.source.adapters if named.gguf else ()
    is_both = config.lora is not None and lasting(config.lora) == lasting(config.model)
    if len(layers) + bool(named.adapter_sign and not is_both) + (config.lora is not None) > 1:
        raise OptionError(f"{named.name} has an adapter already, and only one can be applied; merge the others")
    if named.adapter_sign and config.lora is None:
        settings = _settings(named)
        base = _base(named, settings)
        base.open_projector(config.mmproj)
        return _with_peft(base, named, settings)
    named.open_projector(config.mmproj)
    if layers:
        return _carrying(named, read_gguf(named.name, layers[0], named.name, named.gguf))
    if config.lora is not None:
        if not named.config:
            raise OptionError(f"{named.name} is an adapter alone; name its base with --model, or leave --lora out")
        return _with_lora(named, config.lora)
    return named


def _with_lora(base: Checkpoint, name: Name) -> Checkpoint:
    if source := find_gguf(name):
        adapter = read_gguf(os.fspath(name), source.path, base.name, base.gguf)
        _carrying(base, adapter)
    else:
        if os.path.isfile(name) and os.path.basename(name) in (CONFIG_FILE, *WEIGHT_FILES):
            name = os.path.dirname(os.path.abspath(name))
        folder = Checkpoint(name, may_hold_adapter=True)
        _with_peft(base, folder, _settings(folder))
    assert base.adapter
    if (trained_for := base.adapter.base) and not _may_be(base, trained_for):
        _log.warning("the adapter %s was trained for %s; make sure that %s is that model", name, trained_for, base.name)
    return base


def _settings(folder: Checkpoint) -> PeftConfig:
    keys = folder.read_json(CONFIG_FILE)
    if keys is None:
        raise folder.lacking(CONFIG_FILE, f"{folder.name} has no {CONFIG_FILE}; name the folder that PEFT saved")
    return read_peft_config(folder.name, keys)


def _base(folder: Checkpoint, settings: PeftConfig) -> Checkpoint:
    """Not the weights beside the adapter, unless it names them: they may have it merged in already."""
    advice = f"name the base yourself, with --model BASE --lora {shlex.quote(folder.name)}"
    name = settings.base_model_name_or_path
    if not name:
        raise CheckpointError(f"{CONFIG_FILE} of {folder.name} names no base model; {advice}")
    if settings.revision not in _USUAL_REVISIONS:
        raise CheckpointError(
            f"{folder.name} needs the revision {settings.revision} of {name}; download it, and {advice}"
        )
    if _QUANTISED_ENDING.search(name):
        raise CheckpointError(f"the base of {folder.name} is {name}, and bitsandbytes is not supported; {advice}")
    try:
        return Checkpoint(name, may_hold_adapter=bool(folder.config) and lasting(name) == lasting(folder.name))
    except CheckpointError as error:
        reason = str(error).partition("; ")[0]
        raise CheckpointError(f"the base of the adapter {folder.name} does not open ({reason}); {advice}") from error


def _with_peft(base: Checkpoint, folder: Checkpoint, settings: PeftConfig) -> Checkpoint:
    path = next(filter(None, map(folder.find, WEIGHT_FILES)), None)
    if path is None:
        raise folder.lacking(WEIGHT_FILES[0], f"the adapter {folder.name} lacks {WEIGHT_FILES[0]}; download it again")
    folder.config = folder.config or base.config  # by which its tokenizer's class is chosen
    base.adapter_folder = folder
    return _carrying(base, read_peft(folder.name, settings, path))


def _carrying(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    base.adapter = adapter
    if size := adapter.vocab_size:
        nested = base.config.get("text_config")
        own = {"text_config": nested | {"vocab_size": size}} if isinstance(nested, dict) else {}
        base.config = base.config | own | ({"vocab_size": size} if "vocab_size" in base.config or not own else {})
    return base


def _may_be(base: Checkpoint, trained_for: str) -> bool:
    """Only names tell a fine-tune from its parent. A quantised copy's name begins as the model's does."""
    names = [base.name, str(base.config.get("_name_or_path"))]
    if base.gguf:
        names += [str(base.gguf.metadata.get(key)) for key in ("general.name", "general.base_model.0.repo_url")]
    wanted = _letters(_QUANTISED_ENDING.sub("", os.path.basename(trained_for.rstrip("/"))))
    return any(re.search(f"{wanted}(?!instruct|chat)", _letters(name)) for name in names)


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
