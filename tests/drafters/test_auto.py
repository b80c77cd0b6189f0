"""What `--drafter auto` finds, and in which order."""

import shutil

import pytest

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.config import EngineConfig
from foredraft.core.errors import CheckpointError
from foredraft.drafters import published
from foredraft.drafters.shelf import RUN_ID_FILE, Shelf
from foredraft.engine.loading import load
from tests.support import tiny
from tests.support.engines import loaded_target
from tests.support.hub import PretendHub


def shelf_of(model):
    loaded = loaded_target(model)
    return Shelf.of(loaded.target, loaded.tokenizer)


def found(model, **options):
    selected = load(EngineConfig(model=model, **options)).selected
    return selected.features.checkpoint.folder if selected.features else selected.origin.name


def trained(model, drafter, folder):
    shutil.copytree(drafter, folder)
    (folder / RUN_ID_FILE).write_text(folder.name)
    shelf_of(model).remember(folder)
    return folder


def with_fitted(model, drafter):
    shelf_of(model).create()
    return shutil.copytree(drafter, shelf_of(model).fitted)


def test_the_newest_of_the_users_drafters_that_is_still_there_comes_first(tiny_llama, tiny_drafter, tmp_path, caplog):
    fitted = with_fitted(tiny_llama, tiny_drafter)
    oldest, older, newest = (trained(tiny_llama, tiny_drafter, tmp_path / name) for name in "abc")
    assert found(tiny_llama) == newest
    (newest / RUN_ID_FILE).write_text("another run's")
    assert found(tiny_llama) == older
    shutil.rmtree(older)
    assert (found(tiny_llama), caplog.text) == (oldest, "")
    (oldest / "model.safetensors").write_text("damaged")
    assert found(tiny_llama) == fitted
    assert "does without trained" in caplog.text


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_it_is_found_for_a_copy_in_another_precision(tiny_llama, tiny_drafter, tmp_path, weights):
    fitted = with_fitted(tiny_llama, tiny_drafter)
    assert found(shutil.copytree(tiny_llama, tmp_path / "copy"), weights=weights) == fitted


@pytest.mark.parametrize(
    ("name", "factor", "weights"),
    [
        ("model.norm.weight", 1.01, "int4"),  # as a full fine-tune would
        ("model.layers.0.mlp.down_proj.weight", 1.2, "auto"),  # as an adapter would
        ("model.layers.0.mlp.down_proj.weight", -1, "int4"),
    ],
)
def test_it_is_not_taken_for_another_model_of_that_shape(tiny_llama, tiny_drafter, tmp_path, name, factor, weights):
    with_fitted(tiny_llama, tiny_drafter)
    other = tiny.edited_copy(tiny_llama, tmp_path, tensors={name: factor * tiny.target().state_dict()[name]})
    assert found(other, weights=weights) == "LOOKUP"


@pytest.mark.parametrize(
    ("model", "base"),
    [
        ("Qwen/Qwen3-8B", "Qwen3-8B"),
        ("unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL", "Qwen3-8B"),
        ("/models/Qwen_Qwen3-14B-IQ4_XS.gguf", "Qwen3-14B"),
        ("ggml-org/gpt-oss-120b-mxfp4-00001-of-00003.gguf", "gpt-oss-120b"),
        ("Meta-Llama-3.1-8B-Instruct-AWQ-INT4/", "Llama-3.1-8B-Instruct"),
        ("Qwen/Qwen3-8B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", None),
    ],
)
def test_a_published_pair_is_known_by_the_models_name(model, base):
    assert published.published_for(model) == published.PAIRS.get(base)


@pytest.fixture
def hub(tiny_llama, tiny_drafter, tmp_path, monkeypatch):
    monkeypatch.setitem(published.PAIRS, tiny_llama.name, PretendHub.NAME)
    return PretendHub(shutil.copytree(tiny_drafter, tmp_path / "repository"), tmp_path / "snapshot", monkeypatch)


def test_a_published_drafter_comes_between_the_users_and_the_fitted_one(
    tiny_llama, tiny_drafter, tmp_path, hub, monkeypatch
):
    monkeypatch.setattr("foredraft.engine.audition.POOR_ACCEPT_LENGTH", 1)
    with_fitted(tiny_llama, tiny_drafter)
    published.download_for(str(tiny_llama))
    assert found(tiny_llama) == hub.snapshot
    own = trained(tiny_llama, tiny_drafter, tmp_path / "own")
    hub.asked.clear()
    assert (found(tiny_llama), hub.asked) == (own, [])


@pytest.mark.parametrize(
    ("fault", "reason"), [(None, "gains nothing"), ("offline", "could not be fetched"), ("no weights", "safetensors")]
)
def test_a_published_drafter_that_fails_is_passed_over(tiny_llama, tiny_drafter, hub, caplog, fault, reason):
    fitted = with_fitted(tiny_llama, tiny_drafter)
    hub.online = fault != "offline"
    if fault == "no weights":
        (hub.repository / "model.safetensors").unlink()
    published.download_for(str(tiny_llama))
    assert found(tiny_llama) == fitted
    assert f"does without {hub.NAME}" in caplog.text
    assert reason in caplog.text


def test_a_model_that_is_here_never_waits_for_a_download(tiny_llama, hub, caplog):
    assert (found(tiny_llama), hub.asked) == ("LOOKUP", [])
    assert f"`foredraft pull {tiny_llama}`" in caplog.text


def test_it_is_fetched_with_a_model_that_is_being_fetched(tiny_llama, tmp_path, hub):
    folder = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model-00001-of-000010.safetensors").touch()
    published.require_at_hand(hub.NAME, Checkpoint(folder))
    hub.online = False
    with pytest.raises(CheckpointError, match="unreachable"):
        published.require_at_hand(hub.NAME, Checkpoint(folder))
    (folder / "model-00010-of-000010.safetensors").touch()
    with pytest.raises(CheckpointError, match="not downloaded"):
        published.require_at_hand(hub.NAME, Checkpoint(folder))


def test_pull_fetches_it(foredraft, tiny_llama, hub):
    foredraft("pull", tiny_llama)
    assert "model.safetensors" in hub.downloaded()
