"""The signs of a PEFT adapter. Wherever one cannot be applied, the base model must never answer in its place."""

import re

from foredraft.core.errors import CheckpointError

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
FILES = (CONFIG_FILE, *WEIGHT_FILES)

_TENSORS = re.compile(r"^base_model\.|(^|\.)(lora_\w+|base_layer|modules_to_save|ia3_l|prompt_embeddings)(\.|$)")


def refusal(name: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{name} holds a PEFT adapter ({evidence}), where a whole model is needed; "
        "merge it into its base model with PEFT's merge_and_unload(), and save that to a new folder"
    )


def refuse_tensor(name: str, tensor_name: str) -> None:
    """A trainer that saves the whole wrapped model leaves no adapter files, and so no record of the scale."""
    if _TENSORS.search(tensor_name):
        raise refusal(name, f"the tensor {tensor_name}")
