"""Every checkpoint method against the `speculators` package, in its own format and renamed into the others."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.families import saved, speculator
from tests.support.proposals import ragged_run

# The package trains with a window that is fixed at the anchor, so it is comparable only inside the window.
WIDE_WINDOW = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 200,
}
SELECTOR = {"conv_group_size": 8, "selector_rank": 10, "selector_top_k": 5}
BLOCK_DRAFTERS = {
    "dflash": ("dflash", {}),
    "dflash, llama config and reduced head": ("dflash", {"layers": {"model_type": "llama"}, "draft_vocab_size": 90}),
    "dflash, causal sliding layer": ("dflash", {"layers": WIDE_WINDOW}),
    "dflash2": ("dflash2", SELECTOR),
    "dflash2, sliding and from the anchor": ("dflash2", SELECTOR | {"layers": WIDE_WINDOW, "sample_from_anchor": True}),
    "dspark without a head": ("dspark", {"markov_rank": 0, "enable_confidence_head": False}),
} | {
    f"dspark, {head}, from the anchor: {anchor}": (
        "dspark",
        {
            "markov_rank": 7,
            "markov_head_type": head,
            "sample_from_anchor": anchor,
            "draft_vocab_size": 200 + 59 * anchor,
        },
    )
    for head in ("vanilla", "gated", "rnn")
    for anchor in (True, False)
}
EAGLES = {
    "llama, reduced head": {"layers": {"model_type": "llama"}, "draft_vocab_size": 90},
    "qwen3, normed residual and output": {"norm_before_residual": True, "norm_output": True},
    "norm before fc": {"norm_before_fc": True, "layers": {"attention_bias": True}},
    "a norm for each of two taps": {"fc_norm": True, "eagle_aux_hidden_state_layer_ids": [1, 3]},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def padded_features(target, model, tokens, length):
    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    features = torch.cat([states[id] for id in model.target_layer_ids], dim=-1)
    return torch.nn.functional.pad(features, (0, 0, 0, length - features.shape[1]))


def block_logits(target, model, tokens, proposal):
    first = int(not model.config.sample_from_anchor)
    model.block_size = rows = len(proposal) + first
    for module in model.modules():
        if hasattr(module, "block_size"):
            module.block_size = rows
    ids = torch.tensor([tokens + [0] * (rows + 1)])
    only_anchor = (torch.arange(ids.shape[1]) == len(tokens) - 1)[None]
    features = padded_features(target, model, tokens, ids.shape[1])
    unused = torch.zeros(1, ids.shape[1], tiny.HIDDEN_SIZE)
    hidden, logits, *_ = model._backbone_forward(
        features, ids, only_anchor, unused, torch.zeros_like(ids), max_anchors=1
    )
    previous = torch.tensor([[tokens[-1], *proposal[:-1]]])
    hidden, logits = hidden[:, first:], logits[:, first:]
    if getattr(model, "markov_head", None):
        logits = logits + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    if hasattr(model, "candidate_selector"):
        logits = torch.full_like(logits, -torch.inf).scatter(
            -1, *model.candidate_selector.select(logits, hidden, previous)
        )
    return logits[0]


def eagle_logits(target, model, tokens, proposal):
    """Training-time test step s, at the anchor's row, is draft step s, given the drafted tokens as its input."""
    ids, steps = torch.tensor([tokens[1:] + proposal]), []
    hook = model.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits[0, len(tokens) - 2]))
    model(padded_features(target, model, tokens, ids.shape[1]), ids, torch.zeros_like(ids), ttt_steps=len(proposal))
    hook.remove()
    return torch.stack(steps)


def check(records, model, reference):
    target = tiny.target()
    ids = torch.arange(model.draft_vocab_size) + (model.d2t if model.use_draft_vocab else 0)
    for tokens, logits, proposal in records:
        expected = reference(target, model, tokens, proposal)
        torch.testing.assert_close(logits[:, ids], expected, rtol=0, atol=1e-3)
        assert proposal == ids[expected.argmax(-1)].tolist()


def flat_copy(source, folder, keys, rename=lambda name: name):
    """The same drafter with a transformers-style config."""
    folder.mkdir()
    fields = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields["transformer_layer_config"] | keys))
    save_file(
        {rename(name): t for name, t in load_file(source / "model.safetensors").items()}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize("name", BLOCK_DRAFTERS)
def test_block_drafters(tiny_llama, tmp_path, name):
    method, keys = BLOCK_DRAFTERS[name]
    model = speculator(method, tiny.target(), **keys)
    records = ragged_run(tiny_llama, saved(model, tmp_path), 4)
    if method == "dflash2":  # the package refuses a block that is shorter than its convolution
        records = [record for record in records if len(record[2]) > 1]
    check(records, model, block_logits)


@pytest.mark.parametrize(("name", "backend"), [*((name, "cpu") for name in EAGLES), ("norm before fc", "torch")])
def test_eagle3(tiny_llama, tmp_path, name, backend):
    model = speculator("eagle3", tiny.target(), **EAGLES[name])
    check(ragged_run(tiny_llama, saved(model, tmp_path), 4, backend=backend), model, eagle_logits)


def test_z_lab_numbers_the_same_taps_one_lower(tiny_llama, tmp_path):
    model = speculator("dflash", tiny.target())
    keys = {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {"target_layer_ids": [2, 0], "mask_token_id": tiny.MASK},
    }
    check(ragged_run(tiny_llama, flat_copy(saved(model, tmp_path), tmp_path / "z", keys), 4), model, block_logits)


@pytest.mark.parametrize("from_anchor", [True, False])
def test_a_missing_anchor_key_means_true_in_deepseeks_format_and_false_in_speculators(
    tiny_llama, tmp_path, from_anchor
):
    model = speculator("dspark", tiny.target(), markov_rank=7, sample_from_anchor=from_anchor)
    folder = saved(model, tmp_path / "saved")
    if from_anchor:
        keys = {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [2, 0], "mask_token_id": tiny.MASK}
        folder = flat_copy(folder, tmp_path / "flat", keys | {"markov_rank": 7})
    else:
        folder = tiny.edited_copy(folder, tmp_path / "keyless", {"sample_from_anchor": None})
    check(ragged_run(tiny_llama, folder, 4), model, block_logits)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        (
            "llama",
            {
                "architectures": ["LlamaForCausalLMEagle3"],
                "eagle_config": {"eagle_aux_hidden_state_layer_ids": [3, 0, 2]},
            },
        ),
        ("llama", {"architectures": ["LlamaForCausalLM"], "eagle_aux_hidden_state_layer_ids": [3, 0, 2]}),
        ("qwen3", {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [2, -1, 1]}),
    ],
)
def test_eagle3_in_flat_formats(tiny_llama, tmp_path, model_type, keys):
    model = speculator("eagle3", tiny.target(), {"model_type": model_type}, draft_vocab_size=90)
    keys = keys | {"draft_vocab_size": 90}
    folder = flat_copy(
        saved(model, tmp_path), tmp_path / "flat", keys, lambda name: name.replace("layers.0.", "midlayer.")
    )
    check(ragged_run(tiny_llama, folder, 4), model, eagle_logits)
