"""The tensors of an adapter that PEFT saved."""

import re
from collections import defaultdict
from pathlib import Path

from torch import Tensor

from foredraft.checkpoints.adapters import CONFIG_FILE
from foredraft.checkpoints.entries import Entry, entries_of
from foredraft.checkpoints.lora.adapter import Adapter, unsupported
from foredraft.checkpoints.lora.peft_config import PeftConfig
from foredraft.checkpoints.tensor_files import open_tensor_file
from foredraft.core.errors import CheckpointError
from foredraft.layers.low_rank import Update

_PREFIX = "base_model.model."
# Some trainers leave the adapter's own name, which is "default", in a tensor's.
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_\w+|token_adapter\.trainable_tokens_delta)(\.default)?(?P<end>\..+)?"
)
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)")
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_LENGTHS = "lora_magnitude_vector"


def read_peft(name: str, config: PeftConfig, path: Path) -> Adapter:
    adapter = Adapter(name, path, config.base_model_name_or_path or None)
    modules: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries_of(open_tensor_file(path)):
        own_name = entry.stored_name.removeprefix(_PREFIX)
        if entry.format is None:
            raise unsupported(name, f"{own_name} stored as {entry.kind}")
        if found := _PART.fullmatch(own_name):
            modules[found["module"]][found["part"] + (found["end"] or "").removesuffix(".weight")] = entry
        elif ".original_module." not in own_name:  # the base's own, beside its trained copy
            own_name = _WRAPPERS.sub("", own_name)
            adapter.replacements[own_name] = entry
            if config.is_copied(own_name.rpartition(".")[0]):
                adapter.untied.add(own_name)
    for module, parts in modules.items():
        if _TOKEN_ROWS in parts:
            adapter.token_rows[f"{module}.weight"] = config.token_ids(module), parts.pop(_TOKEN_ROWS).numbers()
        if parts:
            adapter.updates[f"{module}.weight"] = _update(name, config, module, parts)
    if not modules:
        raise CheckpointError(f"{path} holds no LoRA tensors; save the adapter again, with all its weights gathered")
    return adapter


def _update(name: str, config: PeftConfig, module: str, parts: dict[str, Entry]) -> Update:
    def take(part: str, num_axes: int) -> Tensor:
        if part not in parts or len(parts[part].shape) != num_axes or 0 in parts[part].shape:
            kind = "matrix" if num_axes == 2 else "vector"
            raise CheckpointError(f"the adapter {name} needs a {kind} {part} for {module}; save it again")
        return parts.pop(part).read()

    if re.search(r"\.experts(\.|$)", module):
        raise unsupported(name, f"updates of a mixture's experts ({module})")
    if "lora_embedding_A" in parts:
        if config.use_dora:
            raise unsupported(name, f"DoRA on the embedding {module}")
        down, up = take("lora_embedding_B", 2).T, take("lora_embedding_A", 2).T
    elif "lora_A" in parts and len(parts["lora_A"].shape) > 2:
        raise unsupported(name, f"an update of the convolution {module}")
    else:
        down, up = take("lora_A", 2), take("lora_B", 2)
    bias = take("lora_B.bias", 1) if "lora_B.bias" in parts else None
    lengths = take(_LENGTHS, 1) if config.use_dora else None
    if parts:
        raise unsupported(name, f"the tensor {module}.{next(iter(parts))}")
    rank = config.rank(module)
    if (len(down), up.shape[1]) != (rank, rank) or any(
        len(each) != len(up) for each in (bias, lengths) if each is not None
    ):
        raise CheckpointError(
            f"the tensors for {module} in the adapter {name} do not have the rank {rank} that its {CONFIG_FILE} gives, "
            "or do not fit each other; use the config that belongs to them"
        )
    return Update(down, up, config.scale(module), bias, lengths)
