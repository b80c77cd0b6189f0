"""The base model never answers in an adapter's place."""

import shutil

import pytest
import torch

from foredraft import LLM, ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.config import DEFAULT_MODEL
from tests.support import adapters, tiny
from tests.support.adapters import loaded_with, logits_of, our_logits
from tests.support.hub import PretendHub

LORA = {"model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(2, 72)}


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, logits_of(adapters.trained(tiny.target(), folder, tiny_llama))


@pytest.fixture(params=["beside its base", "alone"])
def adapter(request, trained, tiny_llama, tmp_path):
    if request.param != "alone":
        shutil.copytree(tiny_llama, tmp_path / "adapter")
    return shutil.copytree(trained[0], tmp_path / "adapter", dirs_exist_ok=True)


def is_applied(trained, model, **options):
    return torch.allclose(our_logits(loaded_with(model, **options)), trained[1], atol=1e-4)


def test_in_a_folder(adapter, trained, tiny_llama):
    assert is_applied(trained, adapter)
    with pytest.raises(ForedraftError, match=r"holds a PEFT adapter \(adapter_config\.json\).*merge_and_unload"):
        LLM(tiny_llama, drafter=adapter)
    with pytest.raises(ForedraftError, match="only one can be applied"):
        LLM(adapter, lora=trained[0])
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(ForedraftError, match=r"has no adapter_config\.json"):
        LLM(adapter, drafter="none")


@pytest.mark.parametrize("adapter", ["beside its base"], indirect=True)
def test_the_weights_beside_it_are_its_base_only_if_somebody_says_so(adapter, trained):
    adapters.edit_settings(adapter, base_model_name_or_path="/gone/base/model")
    with pytest.raises(ForedraftError, match=r"/gone/base/model does not exist.*--model BASE --lora"):
        LLM(adapter)
    assert is_applied(trained, adapter, lora=adapter)
    adapters.edit_settings(adapter, base_model_name_or_path=str(adapter))
    assert is_applied(trained, adapter)


def test_on_the_hub_and_then_offline(adapter, trained, tiny_llama, tmp_path, monkeypatch):
    hub = PretendHub(adapter, tmp_path / "snapshot", monkeypatch)
    assert is_applied(trained, hub.NAME)
    assert "model.safetensors" not in hub.downloaded()
    hub.online = False
    assert is_applied(trained, hub.NAME)
    assert is_applied(trained, tiny_llama, lora=hub.NAME)


@pytest.mark.parametrize("adapter", ["beside its base"], indirect=True)
def test_on_the_hub_when_only_its_base_is_cached(adapter, trained, tiny_llama, tmp_path, monkeypatch):
    hub = PretendHub(adapter, tmp_path / "snapshot", monkeypatch)
    shutil.copytree(tiny_llama, hub.snapshot, dirs_exist_ok=True)
    assert is_applied(trained, hub.NAME)


def test_the_hub_is_asked_for_an_adapter_until_it_has_answered(tiny_llama, tmp_path, monkeypatch):
    hub = PretendHub(tiny_llama, tmp_path / "snapshot", monkeypatch)
    shutil.copytree(tiny_llama, hub.snapshot, dirs_exist_ok=True)
    for hub.online in (False, True, True):
        Checkpoint(hub.NAME)
    assert hub.asked == ["adapter_config.json"] * 2


def test_the_cached_default_model_asks_the_hub_nothing(tiny_llama, tmp_path, monkeypatch):
    hub = PretendHub(tiny_llama, tmp_path / "snapshot", monkeypatch)
    shutil.copytree(tiny_llama, hub.snapshot, dirs_exist_ok=True)
    Checkpoint(DEFAULT_MODEL)
    assert hub.asked == []


def test_among_the_models_own_tensors(tiny_llama, tiny_drafter, tmp_path):
    named = r"PEFT adapter \(the tensor .*lora_A"
    with pytest.raises(ForedraftError, match=named):
        LLM(tiny.edited_copy(tiny_llama, tmp_path / "target", tensors=LORA), drafter="none")
    with pytest.raises(ForedraftError, match=named):
        LLM(tiny_llama, drafter=tiny.edited_copy(tiny_drafter, tmp_path / "drafter", tensors=LORA))
