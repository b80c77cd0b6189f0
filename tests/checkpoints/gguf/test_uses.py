"""A GGUF stands wherever a model is named, and drafters serve it as they do its safetensors."""

import json

import pytest
import torch

from foredraft import LLM
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from tests.support import mtp, tiny
from tests.support.architectures import check_bit_identity, check_drafting, check_ranks
from tests.support.engines import greedy
from tests.support.gguf_models import converted
from tests.support.proposals import ragged_run
from tests.support.servers import serving


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """`tiny_llama`, in two parts."""
    return converted(tiny.target()).write(tmp_path_factory.mktemp("gguf") / "Tiny-F32.gguf", tensors_per_part=20)


def assert_same_proposals(first, second):
    runs = list(zip(first, second, strict=True))
    assert runs
    for (known, logits, drafted), (other_known, other_logits, other_drafted) in runs:
        assert (list(known), list(drafted)) == (list(other_known), list(other_drafted))
        torch.testing.assert_close(logits, other_logits, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_drafter_does_not_inherit_the_files_rope_layout(path, tiny_llama, tiny_drafter):
    layout = load(EngineConfig(model=path, drafter=tiny_drafter)).layout
    assert (layout.name, layout.source) == ("split-half", "the default, which is the target's too")
    assert_same_proposals(*(ragged_run(model, tiny_drafter, 4) for model in (path, tiny_llama)))


def test_a_gguf_drafts_as_a_small_model(path, tiny_llama):
    (reply,) = LLM(tiny_llama, drafter=path, draft_tokens=3).generate("abc", greedy(13, ignore_eos=True))
    assert reply.steps <= 4  # it is the target, so every guess is right


@pytest.mark.slow
@pytest.mark.parametrize("as_ollama", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_embedded_mtp_head_drafts_as_in_safetensors(tmp_path, as_ollama):
    model = tiny.target("qwen3_5_text", **tiny.HYBRID)
    head = mtp.Head(model.model).tensors()
    folder = tiny.edited_copy(tiny.save_target(tmp_path / "plain", model), tmp_path / "whole", tensors=head)
    contents = converted(model, head)
    if as_ollama:
        layer = {name.replace("blk.4", "mtp.layers.0"): tensor for name, tensor in contents.tensors.items()}
        published = {name: tensor.numpy() for name, tensor in head.items() if ".layers." not in name}
        published |= {
            name: each - ("_norm" in name) for name, each in layer.items() if "mtp" in name and "nextn" not in name
        }
        contents = converted(model).edited(tensors=published)
    path = contents.write(tmp_path / "model.gguf")
    assert load(EngineConfig(model=path)).drafter_name == "mtp + table"
    assert_same_proposals(*(ragged_run(each, "mtp", 3) for each in (path, folder)))


@pytest.mark.slow
def test_the_checks_of_every_architecture_hold_for_a_file(tmp_path):
    path = converted(tiny.hybrid()).write(tmp_path / "model.gguf")
    check_bit_identity(path)
    check_drafting(path)
    check_ranks(path)


@pytest.mark.thorough
def test_doctor_and_bench(foredraft, tmp_path, path, tiny_drafter):
    (tmp_path / "prompts.txt").write_text("one\n")
    common = ["--model", path, "--drafter", tiny_drafter, "--prompts", tmp_path / "prompts.txt"]
    assert json.loads(foredraft("doctor", *common, "--json").out)["model"] == str(path)
    assert foredraft("bench", *common, "--max-tokens", 4).status == 0


@pytest.mark.thorough
def test_a_drafter_is_trained_for_a_quantised_file_and_keeps_its_path_private(foredraft, tmp_path, llama):
    path, out = llama.quantised("Q8_0").write(tmp_path / "private" / "model.gguf"), tmp_path / "drafter"
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    options = ["--model", path, "--prompts", tmp_path / "prompts.txt", "--out", out, "--minutes", 0.1]
    assert foredraft("train", *options).status == 0
    assert "private/" not in json.dumps(json.loads((out / "config.json").read_text())["foredraft"])
    drafted, plain = (LLM(path, drafter=each).generate("one", greedy(12))[0].token_ids for each in (out, "none"))
    assert drafted == plain


@pytest.mark.thorough
def test_ranks_serve_a_file_under_its_own_name(path, tiny_llama):
    (expected,) = LLM(tiny_llama, drafter="none").generate("abc", greedy(6))
    with serving(str(path), "--tensor-parallel-size", "2", "--threads", "2") as server:
        assert server.model == "Tiny-F32"
        assert server.complete("abc", max_tokens=6).choices[0].text == expected.text
