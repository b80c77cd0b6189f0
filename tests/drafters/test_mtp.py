import json

import pytest
import torch

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from tests.support import mtp, tiny, vision
from tests.support.proposals import quick_only, ragged_run

KINDS = {"qwen3_5_text": tiny.HYBRID, "qwen3_5_moe_text": tiny.HYBRID | tiny.EXPERTS | tiny.SHARED_EXPERT}


def saved(folder, kind="qwen3_5_text", **options):
    target = tiny.target(kind, **KINDS[kind], mtp_num_hidden_layers=1)
    head = mtp.Head(target.model)
    return vision.add_tensors(tiny.save_target(folder, target, **options), head.tensors()), target, head


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", quick_only(KINDS, "qwen3_5_text"))
def test_proposals_match_a_head_of_transformers_layers(tmp_path, kind, backend):
    folder, target, head = saved(tmp_path, kind)
    for known, logits, drafted in ragged_run(folder, "mtp", 4, backend=backend):
        positions = torch.arange(len(known) + 4).expand(3, -1)
        expected = mtp.draft_logits(head, target, {"input_ids": torch.tensor([known])}, drafted, positions)
        torch.testing.assert_close(logits, expected, rtol=0, atol=2e-3)


def test_auto_picks_the_head_only_if_its_tensors_are_there(tmp_path, tiny_llama):
    folder, _, head = saved(tmp_path / "whole")
    assert load(EngineConfig(model=folder)).drafter_name == "mtp + table"
    headless = tiny.edited_copy(folder, tmp_path / "headless", tensors=dict.fromkeys(head.tensors()))
    assert load(EngineConfig(model=headless)).drafter_name == "table"
    for model in (headless, tiny_llama):
        with pytest.raises(ForedraftError, match="has no MTP head"):
            LLM(model, drafter="mtp")
    with pytest.raises(ForedraftError, match="--draft-rope cannot be used with --drafter mtp"):
        LLM(folder, draft_rope="interleaved")


def test_a_missing_tensor_is_named_and_does_not_stop_plain_decoding(tmp_path):
    folder = tiny.edited_copy(saved(tmp_path / "whole")[0], tmp_path / "cut", tensors={"mtp.norm.weight": None})
    with pytest.raises(ForedraftError, match=r"lacks the tensor mtp\.norm\.weight"):
        LLM(folder)
    assert LLM(folder, drafter="none").generate("a", SamplingParams(max_tokens=2))[0].token_ids


def test_seeded_output_is_plain_decodings(tmp_path):
    llm = LLM(saved(tmp_path)[0], draft_tokens=3)
    drafted, plain = llm.generate(
        ["abc"] * 2,
        [SamplingParams(temperature=3, seed=1, max_tokens=60, ignore_eos=True, speculate=on) for on in (True, False)],
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.steps < 0.8 * plain.steps  # so hot that only the shared noise can make a random head right


def test_doctor_measures_the_head(foredraft, tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.doctor.examination._REPLY_TOKENS", 24)
    diagnosis = json.loads(foredraft("doctor", "--model", saved(tmp_path)[0], "--json").out)
    assert (diagnosis["method"], diagnosis["healthy"]) == ("mtp", False)
    assert 1 <= diagnosis["accept_length"] < 1.1
