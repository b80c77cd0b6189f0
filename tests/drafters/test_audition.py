"""What is measured at load: which layers a list of ids means, and whether a drafter of the right shape fits."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft import LLM, ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.config import DEFAULT_MODEL, EngineConfig
from foredraft.drafters import selection
from foredraft.engine.loading import load
from foredraft.engine.replay import Transcriber
from tests.support import counting, tiny
from tests.support.engines import greedy


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return counting.save_target(tmp_path_factory.mktemp("counter"))


@pytest.fixture
def bundled(counter, tmp_path, monkeypatch):
    folder = counting.save_drafter(tmp_path / "bundled", 2, **counting.trained_for(counter))
    monkeypatch.setattr(selection, "BUNDLED_FOLDER", folder)
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def auditions(monkeypatch):
    """The prompts of each time that a target answered some."""
    asked, answer = [], Transcriber.answer
    monkeypatch.setattr(Transcriber, "answer", lambda *arguments: asked.append(arguments[1]) or answer(*arguments))
    return asked


@pytest.mark.parametrize("ids", [[1, 2, 3], pytest.param([2, 2, 3], marks=pytest.mark.slow)])
@pytest.mark.parametrize("offset", [0, 1])
def test_ids_that_may_count_either_way_get_the_layers_that_the_drafter_learned(counter, tmp_path, ids, offset):
    drafter = counting.save_drafter(tmp_path, ids[1] + offset, eagle_config={"eagle_aux_hidden_state_layer_ids": ids})
    llm = LLM(counter, drafter=drafter, draft_tokens=1)
    assert list(llm._engine.drafters[0].taps) == [id + offset for id in ids]
    assert llm.generate("z", greedy(21))[0].accept_length == 2


@pytest.mark.parametrize(("ids", "taps"), [([1, 2, 3], (2, 3, 4)), ([2, 2, 3], (2, 2, 3))])
def test_a_drafter_that_does_not_know_the_probes_text_keeps_the_likelier_layers(counter, tmp_path, ids, taps):
    drafter = counting.save_drafter(tmp_path, 0, known=range(40, 90), eagle_aux_hidden_state_layer_ids=ids)
    assert load(EngineConfig(counter, drafter)).drafters[0].taps == taps


@pytest.mark.parametrize(
    ("keys", "taps"),
    [
        ({}, (2, 2, 1)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 1, 0]}, (2, 2, 1)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 4]}, (1, 2, 4)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "target_layer_ids": [0, 1, 2]}, (1, 2, 3)),
    ],
)
def test_ids_with_one_meaning_are_not_measured(counter, tmp_path, auditions, keys, taps):
    assert load(EngineConfig(counter, counting.save_drafter(tmp_path, 2, **keys))).drafters[0].taps == taps
    assert not auditions


@pytest.mark.parametrize(
    ("options", "name"), [({}, "table"), ({"draft_tokens": 2}, "table"), ({"verify": "rejection"}, None)]
)
def test_another_model_of_the_same_shape_does_not_get_the_bundled_drafter(bundled, tiny_llama, caplog, options, name):
    assert load(EngineConfig(tiny_llama, **options)).drafter_name == name
    assert "no bundled drafter fits" in caplog.text


def test_its_own_model_gets_it_unmeasured_and_a_fine_tune_quietly(bundled, counter, tmp_path, auditions, caplog):
    assert load(EngineConfig(counter)).drafter_name == "bundled + table"
    assert not auditions
    torch.manual_seed(0)
    tuned = {
        name: t * (1 + 0.02 * torch.randn(t.shape)) for name, t in load_file(counter / "model.safetensors").items()
    }
    fine_tune = tiny.edited_copy(counter, tmp_path / "tuned", tensors=tuned)
    assert load(EngineConfig(fine_tune)).drafter_name == "bundled + table"
    assert len(auditions) == 1
    assert not caplog.records


def test_a_verdict_is_remembered_for_the_same_weights_and_prompts_alone(
    bundled, counter, tiny_llama, tmp_path, auditions
):
    copy = shutil.copytree(counter, tmp_path / "copy")
    for options in ({}, {}, {"reasoning": "off"}, {"chat_template_kwargs": {"ending": "!"}}, {"reasoning": "off"}):
        assert load(EngineConfig(copy, **options)).drafter_name == "bundled + table"
    assert [tiny.tokenizer().decode(prompts[0][-1]) for prompts in auditions] == [".", "~", "!"]
    path = copy / "model.safetensors"
    before = path.stat()
    shutil.copyfile(tiny_llama / path.name, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert load(EngineConfig(copy)).drafter_name == "table"


def test_a_named_drafter_for_another_model_is_kept_with_a_warning(bundled, counter, tiny_llama, tmp_path, caplog):
    for name in ("bundled", counting.save_drafter(tmp_path / "own", 2, **counting.trained_for(counter))):
        caplog.clear()
        assert load(EngineConfig(tiny_llama, name)).drafter_name == str(name)
        assert f"pass --model {counter}" in caplog.text


def test_a_narrow_drafter_on_a_copy_of_its_model_gets_no_warning(counter, tmp_path, caplog):
    drafter = counting.save_drafter(tmp_path, 2, known=[*range(40, 90), 3, 250], **counting.trained_for("org/counter"))
    assert load(EngineConfig(counter, drafter)).drafters
    assert not caplog.records


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"foredraft": {"target": "org/wide"}}, "it was trained for org/wide, so pass --model org/wide"),
        ({"speculators_config": {"verifier": {"name_or_path": "/my models/a"}}}, "pass --model '/my models/a'"),
        ({"foredraft": {"target_folder": "wide"}}, "the model in a folder named wide, so pass that as --model"),
        ({"speculators_config": {"verifier": 7}}, "is 72; use one made for this target"),
    ],
)
def test_a_misfit_names_the_target_that_the_drafter_records(counter, tmp_path, keys, advice):
    with pytest.raises(ForedraftError, match="its hidden_size is 96") as refusal:
        LLM(counter, drafter=counting.save_drafter(tmp_path, 2, hidden_size=96, **keys))
    assert advice in str(refusal.value)


def test_a_run_with_nothing_wrong_is_quiet(foredraft, bundled, counter):
    status, _, err = foredraft("generate", "z", "--model", counter, "--max-tokens", 4, "--json")
    assert (status, err) == (0, "")


@pytest.mark.real_model
@pytest.mark.thorough
def test_the_default_model_in_another_basis_does_not_get_the_bundled_drafter(tmp_path):
    """With the channels of its residual stream shuffled it writes the same text, from features that mean nothing."""
    original, order = Checkpoint(DEFAULT_MODEL), torch.randperm(960, generator=torch.Generator().manual_seed(0))
    tensors = load_file(original.find("model.safetensors"))
    assert load(EngineConfig(shutil.copytree(original.folder, tmp_path / "copy"))).drafter_name == "bundled + table"
    writes = {name for name, tensor in tensors.items() if tensor.ndim == 1 or "o_proj" in name or "down_proj" in name}
    shuffled = {name: tensor.index_select(int(name not in writes), order) for name, tensor in tensors.items()}
    save_file(shuffled, tmp_path / "copy" / "model.safetensors")
    assert load(EngineConfig(tmp_path / "copy")).drafter_name == "table"
