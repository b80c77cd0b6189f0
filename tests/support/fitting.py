"""A tiny drafter in the bundled one's place, with what is shipped for it, and a twin of its target to fit it to."""

import json
import random
import string

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.calibration import source_of
from foredraft.adapt import passages, source
from foredraft.adapt.descent.recipe import Recipe
from foredraft.core.config import EngineConfig
from foredraft.drafters.fingerprint import Fingerprint
from foredraft.engine.loading import load
from foredraft.train.design import Design
from tests.support import tiny
from tests.support.engines import loaded_target

NUM_PASSAGES = 10
TWIN_IDS = [*range(255, -1, -1), tiny.START, tiny.END, tiny.MASK]  # and back again


def save_tokenizer(folder, merges=()):
    """The tiny one with its bytes in the opposite order. Merged tokens come last."""
    vocabulary = {text: TWIN_IDS[id] for text, id in tiny.tokenizer().get_vocab().items()}
    vocabulary |= {"".join(pair): id for id, pair in enumerate(merges, tiny.VOCAB_SIZE)}
    backend = Tokenizer(models.BPE(vocabulary, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<mask>"])
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return folder


def save_twin(folder):
    """The tiny Llama's function, at twice its width and with other token ids."""
    twin = tiny.target(hidden_size=2 * tiny.HIDDEN_SIZE, head_dim=tiny.HIDDEN_SIZE // 6)
    tensors = {}
    for name, tensor in tiny.target().state_dict().items():
        if tensor.ndim == 1 or "o_proj" in name or "down_proj" in name:
            tensors[name] = torch.cat([tensor, tensor])
        else:
            tensors[name] = torch.cat([tensor, tensor], dim=1) / (1 if "embed" in name else 2)
        if len(tensor) == tiny.VOCAB_SIZE:
            tensors[name] = tensors[name][TWIN_IDS]
    twin.load_state_dict(tensors)
    twin.save_pretrained(folder)
    return save_tokenizer(folder)


def _save_drafter(folder, target):
    design = Design.new("dspark", target, Recipe(rank=32, window=64), tiny.MASK)
    generator = torch.Generator().manual_seed(0)
    embedding = tiny.target().state_dict()["model.embed_tokens.weight"]  # the real one's target ties it to its head
    tensors = {"d2t": torch.zeros(target.vocab_size, dtype=torch.long), "lm_head.weight": embedding}
    for name, shape in design.spec(target).tensor_shapes().items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = noise * shape[1] ** -0.5 if len(shape) == 2 else 0.3 * noise + name.endswith("weight")
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(design.config("z-lab", target)))


def _write_passages(folder):
    generator = random.Random(0)

    def text(length):
        return "".join(generator.choices(string.ascii_letters + string.digits + " .,", k=length))

    lines = (json.dumps({"prompt": text(10), "reply": text(90), "thinks": False}) for _ in range(NUM_PASSAGES))
    (folder / "passages.jsonl").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def tiny_bundle(tiny_llama, tmp_path_factory):
    """The drafter's folder. What is shipped for it is rounded finely."""
    drafter, calibration = tmp_path_factory.mktemp("bundled"), tmp_path_factory.mktemp("calibration")
    _save_drafter(drafter, loaded_target(tiny_llama).target.spec)
    _write_passages(calibration)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("foredraft.drafters.selection.BUNDLED_FOLDER", drafter)
        patch.setattr(passages, "FOLDER", calibration)
        patch.setattr(source, "_STEPS", dict.fromkeys(source._STEPS, 0.05))
        loaded = load(EngineConfig(model=tiny_llama, drafter="bundled", draft_tokens=3))
        source_of(loaded, num_embedded=tiny.VOCAB_SIZE - 20, prompts=()).write(
            Fingerprint.of(loaded.target, loaded.tokenizer), calibration
        )
        yield drafter


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return save_twin(tmp_path_factory.mktemp("twin"))
