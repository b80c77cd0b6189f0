"""Checkpoints of a given shape with random weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.methods import recognise
from foredraft.layers.outline import Shapes
from foredraft.ops.device import devices_for
from foredraft.target.spec import TargetSpec


def save_target(folder: Path, config: dict[str, object]) -> TargetSpec:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    spec = TargetSpec.read(Checkpoint(folder))
    _save_weights(folder, spec.tensor_shapes(own_head=not spec.tied))
    words = Tokenizer(models.WordLevel({str(id): id for id in range(spec.vocab_size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return spec


def save_drafter(folder: Path, config: dict[str, object], target: TargetSpec) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    _save_weights(folder, DFlashSpec.read(recognise(str(folder), config), target).tensor_shapes())


def _save_weights(folder: Path, shapes: Shapes) -> None:
    (device,) = devices_for(1)  # a processor takes minutes to draw billions of numbers
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=shape[-1] ** -0.5).cpu()
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
