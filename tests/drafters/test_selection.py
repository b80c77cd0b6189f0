import pytest
import torch

from foredraft import LLM, ForedraftError
from foredraft.config import EngineConfig
from foredraft.drafters.selection import select_drafter
from foredraft.layers.attention import Mask
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.spec import TargetSpec
from tests.support import tiny
from tests.support.engines import REAL_CONFIGS, greedy


def select(target, drafter, **options):
    return select_drafter(EngineConfig(drafter=drafter, **options), TargetSpec.read(Checkpoint(target)))


def nested(**keys):
    return {"dflash_config": {"mask_token_id": tiny.MASK, "target_layer_ids": [2, 0]} | keys}


def test_the_published_qwen3_drafter_is_read():
    spec = select(REAL_CONFIGS / "Qwen3-8B", REAL_CONFIGS / "specforge-qwen3-8b-dflash").spec
    assert (spec.taps, spec.trained_tokens, spec.mask_token) == ((2, 10, 18, 26, 34), 15, 151669)
    assert spec.stack.masks == (Mask(causal=False),) * 5
    assert spec.tensor_shapes()["fc.weight"] == (4096, 5 * 4096)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("specforge-qwen3-4b-dflash", "does not fit .* hidden_size is 2560, and the target's is 4096"),
        ("specforge-qwen3-8b-dspark", "DSpark drafters are not supported yet"),
        ("specforge-qwen3-8b-eagle3", "EAGLE-3 drafters are not supported yet"),
        ("Qwen3.8-27B-DFlash2", "DFlash2 drafters are not supported yet"),
        ("MiMo-V2.5-Pro-FP4-DFlash", "attention_sink_bias and attention_value_scale"),
        ("Qwen3-0.6B", "is not a drafter"),
    ],
)
def test_other_real_checkpoints_are_refused(name, message):
    with pytest.raises(ForedraftError, match=message):
        select(REAL_CONFIGS / "Qwen3-8B", REAL_CONFIGS / name)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"hidden_norm.weight": None}, "lacks the tensor hidden_norm.weight"),
        ({}, {"fc.weight": None, "fc.qweight": torch.zeros(2)}, "lacks the tensor fc.weight"),
        ({}, {"markov_head.w1": torch.zeros(2)}, "unknown tensor markov_head.w1"),
        ({"num_target_layers": 9}, {}, "num_target_layers is 9, and the target's is 4"),
        ({"vocab_size": 300}, {}, "vocab_size is 300"),
        (nested(target_layer_ids=[0, 4]), {}, r"target_layer_ids are \[0, 4\]"),
        (nested(target_layer_ids=[0]), {}, "fc.weight of shape"),
        (nested(mask_token_id=None), {}, "mask_token_id"),
        (nested(projector_type="domino"), {}, "projector_type"),
        ({"is_neox_style": False}, {}, "interleaved RoPE"),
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
    assert select(tiny_llama, drafter).spec.stack.masks == (Mask(causal=False, window=7),) * 2


def test_auto_decodes_plainly_where_the_bundled_drafter_does_not_fit(tiny_llama, caplog):
    assert LLM(tiny_llama).generate(["hi"], greedy(9, ignore_eos=True))[0].steps == 8
    assert "no bundled drafter fits" in caplog.text
    with pytest.raises(ForedraftError, match="does not fit"):
        LLM(tiny_llama, drafter="bundled")


@pytest.mark.parametrize("drafter", ["auto", "none"])
def test_a_draft_length_is_refused_when_nothing_would_draft(tiny_llama, drafter):
    with pytest.raises(ForedraftError, match="--draft-tokens"):
        LLM(tiny_llama, drafter=drafter, draft_tokens=4)


def test_drafting_past_the_trained_block_is_honoured_with_a_warning(tiny_llama, tiny_drafter, caplog):
    assert select(tiny_llama, tiny_drafter, draft_tokens=20).draft_tokens == 20
    assert "trained for 15 tokens" in caplog.text
