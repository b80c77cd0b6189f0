from dataclasses import replace

import pytest
import torch

from foredraft import LLM, ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.config import EngineConfig
from foredraft.drafters.selection import select_drafters
from foredraft.layers.outline import Mask
from foredraft.target.spec import TargetSpec
from tests.support import tiny
from tests.support.engines import REAL_CONFIGS


def select(target, drafter, **options):
    return select_drafters(
        EngineConfig(drafter=drafter, **options), Checkpoint(target), TargetSpec.read(Checkpoint(target))
    )[0]


def nested(**keys):
    return {"dflash_config": {"mask_token_id": tiny.MASK, "target_layer_ids": [2, 0]} | keys}


def spec_of(target, drafter):
    return select(target, drafter).features.spec


def real_spec(name, hidden_size=4096, num_layers=36, vocab_size=151936):
    """Read against a target of the sizes that it was made for."""
    target = TargetSpec.read(Checkpoint(REAL_CONFIGS / "Qwen3-8B"))
    target = replace(target, hidden_size=hidden_size, num_layers=num_layers, vocab_size=vocab_size)
    (selected,) = select_drafters(EngineConfig(drafter=REAL_CONFIGS / name), None, target)
    return selected.method, selected.features.spec


@pytest.mark.parametrize(
    ("name", "sizes", "method", "taps", "trained_tokens", "shapes"),
    [
        ("specforge-qwen3-8b-dflash", (), "dflash", (2, 10, 18, 26, 34), 15, {"fc.weight": (4096, 20480)}),
        (
            "specforge-qwen3-4b-dflash",
            (2560,),
            "dflash",
            (2, 10, 18, 26, 34),
            15,
            {"layers.4.self_attn.o_proj.weight": (2560, 4096)},
        ),
        (
            "specforge-qwen3.5-4b-dflash",
            (2560, 32, 248320),
            "dflash",
            (2, 9, 16, 23, 30),
            15,
            {"layers.0.mlp.up_proj.weight": (9728, 2560)},
        ),
        (
            "specforge-qwen3-8b-dspark",
            (),
            "dspark",
            (2, 10, 18, 26, 34),
            7,
            {"markov_head.markov_w2.weight": (151936, 256)},
        ),
        (
            "specforge-qwen3-8b-eagle3",
            (),
            "eagle3",
            (2, 18, 33),
            None,
            {"layers.0.self_attn.k_proj.weight": (1024, 8192)},
        ),
        ("specforge-qwen3-235B-A22B-eagle3", (4096, 94), "eagle3", (2, 47, 91), None, {"fc.weight": (4096, 12288)}),
        ("specforge-qwen2-5-vl-7b-eagle3", (3584, 28, 152064), "eagle3", (2, 14, 25), None, {"norm.weight": (3584,)}),
        ("specforge-qwen2.5-vl-32b-eagle3", (5120, 64, 152064), "eagle3", (2, 32, 61), None, {"norm.weight": (5120,)}),
        ("specforge-qwq-32B-eagle3", (5120, 64, 152064), "eagle3", (2, 32, 61), None, {"fc.weight": (5120, 15360)}),
        (
            "Qwen3.8-27B-DFlash2",
            (5120, 64, 248320),
            "dflash2",
            (6, 20, 34, 48, 62),
            7,
            {"layers.4.mlp_conv.kernel_projection.weight": (1280, 5120)},
        ),
        (
            "Muse-Glimmer-30B-DFlash2",
            (6656, 52, 202048),
            "dflash2",
            (2, 14, 26, 38, 50),
            15,
            {"candidate_selector.successor_codebook": (202048, 256)},
        ),
    ],
)
def test_real_configs_are_recognised(name, sizes, method, taps, trained_tokens, shapes, caplog):
    found, spec = real_spec(name, *sizes)
    assert (found, spec.taps, spec.trained_tokens) == (method, taps, trained_tokens)
    assert shapes.items() <= spec.tensor_shapes().items()
    assert spec.other_taps is None
    assert not caplog.records


def test_details_of_real_configs():
    _, muse = real_spec("Muse-Glimmer-30B-DFlash2", 6656, 52, 202048)
    assert (muse.stack.masks, muse.logit_cap, muse.rotary.base) == ((Mask(causal=False, window=2048),) * 5, 20, 5e5)
    _, eagle = real_spec("specforge-qwen3-8b-eagle3")
    assert (eagle.draft_vocab_size, eagle.stack.head_norms, eagle.norm_before_residual) == (32000, False, False)
    _, qwq = real_spec("specforge-qwq-32B-eagle3", 5120, 64, 152064)
    assert (qwq.stack.attention_bias, qwq.stack.masks, qwq.rotary.base) == (False, (Mask(),), 1e6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("specforge-qwen3-4b-dflash", "does not fit .* hidden_size is 2560, and the target's is 4096"),
        ("MiMo-V2.5-Pro-FP4-DFlash", "attention_sink_bias and attention_value_scale"),
    ],
)
def test_other_real_checkpoints_are_refused(name, message):
    with pytest.raises(ForedraftError, match=message):
        select(REAL_CONFIGS / "Qwen3-8B", REAL_CONFIGS / name)


def test_an_unknown_architecture_is_refused(tiny_llama, tmp_path):
    with pytest.raises(ForedraftError, match="GemmaForCausalLM is neither"):
        select(tiny_llama, tiny.edited_copy(tiny_llama, tmp_path, {"architectures": ["GemmaForCausalLM"]}))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"hidden_norm.weight": None}, "lacks the tensor hidden_norm.weight"),
        ({}, {"fc.weight": None}, "lacks the tensor fc.weight"),
        ({}, {"fc.weight": None, "fc.qweight": torch.zeros(2)}, "its weights are quantised, but"),
        ({}, {"markov_head.w1": torch.zeros(2)}, "unknown tensor markov_head.w1"),
        ({"num_target_layers": 9}, {}, "num_target_layers is 9, and the target's is 4"),
        ({"vocab_size": 300}, {}, "vocab_size is 300"),
        (nested(target_layer_ids=[0, 4]), {}, r"target_layer_ids are \[0, 4\]"),
        (nested(target_layer_ids=[0]), {}, "fc.weight of shape"),
        (nested(mask_token_id=None), {}, "mask_token_id"),
        (nested(projector_type="domino"), {}, "projector_type"),
        ({"speculators_model_type": "peagle"}, {}, "method 'peagle'"),
        ({"is_neox_style": "false"}, {}, "is_neox_style in config.json must be true or false"),
        ({}, {"norm.weight": torch.full((72,), torch.nan)}, "not finite in norm.weight"),
        ({"markov_rank": 4}, {}, "lacks the tensor markov_head.markov_w1"),
        ({"foredraft": {"format_version": 2}}, {}, "format version 2"),
        ({"draft_vocab_size": 9}, {}, "lacks the tensor d2t"),
        ({"draft_vocab_size": 9}, {"d2t": torch.arange(250, 259)}, "offsets, not ids"),
    ],
)
def test_a_faulty_drafter_is_refused(tiny_llama, tiny_drafter, tmp_path, config, tensors, message):
    with pytest.raises(ForedraftError, match=message):
        LLM(tiny_llama, drafter=tiny.edited_copy(tiny_drafter, tmp_path, config, tensors))


def test_use_swa_windows_every_layer(tiny_llama, tiny_drafter, tmp_path):
    drafter = tiny.edited_copy(tiny_drafter, tmp_path, nested(use_swa=True, swa_window_size=7))
    assert spec_of(tiny_llama, drafter).stack.masks == (Mask(causal=False, window=7),) * 2


def test_auto_only_looks_up_where_the_bundled_drafter_does_not_fit(tiny_llama, caplog):
    assert select(tiny_llama, "auto").method == "table"
    assert "no bundled drafter fits" in caplog.text
    assert not LLM(tiny_llama, verify="rejection")._engine.drafters
    with pytest.raises(ForedraftError, match="does not fit"):
        LLM(tiny_llama, drafter="bundled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafter": "none", "draft_tokens": 4}, "--draft-tokens cannot be used"),
        ({"draft_weights": "int8"}, "cannot be used as no bundled drafter fits"),
        ({"drafter": ["ngram", "auto"]}, "--drafter auto cannot be merged"),
        ({"drafter": ["ngram", "ngram"]}, "named twice"),
        ({"drafter": ["ngram", "mtp"], "verify": "rejection"}, "one --drafter"),
    ],
)
def test_options_that_could_not_be_honoured_are_refused(tiny_llama, options, message):
    with pytest.raises(ForedraftError, match=message):
        LLM(tiny_llama, **options)


def test_drafting_past_the_trained_block_is_honoured_with_a_warning(tiny_llama, tiny_drafter, caplog):
    assert select(tiny_llama, tiny_drafter, draft_tokens=20).draft_tokens == 20
    assert "trained for 15 tokens" in caplog.text
