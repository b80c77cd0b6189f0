"""Adapters that PEFT itself makes and saves."""

import copy
import json
import warnings

import torch
from peft import LoraConfig, get_peft_model

from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from tests.support import tiny
from tests.support.engines import logits_in_chunks

TOKENS = tiny.random_tokens(9, 0)


def trained(model, folder, base, **settings):
    """A copy of the model with an adapter that has moved far from its start, which is saved to the folder."""
    model = copy.deepcopy(model)
    model.name_or_path = str(base)
    torch.manual_seed(3)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        adapted = get_peft_model(
            model, LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
        )
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()


def edit_settings(folder, **keys):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


def loaded_with(model, **options):
    return load(EngineConfig(model=model, drafter="none", **options))


def our_logits(loaded, tokens=TOKENS, chunk=9):
    return logits_in_chunks(loaded.target, tokens, chunk)[0].cpu()


def relative_error(logits, expected):
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())
