"""Every way to name a GGUF leads to the right file, and fetches no other."""

import hashlib
import json
import os

import huggingface_hub
import pytest

from foredraft import LLM, ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.gguf import ollama
from foredraft.checkpoints.gguf.finding import find_gguf
from foredraft.checkpoints.weights import Weights
from foredraft.core.config import lasting
from foredraft.core.model_names import served_name
from tests.support import tiny
from tests.support.engines import greedy
from tests.support.hub import PretendHub

REPOSITORY = "nobody/Tiny-GGUF"
LISTED = (
    "README.md",
    "config.json",
    "Tiny-BF16.gguf",
    "Tiny-F16.gguf",
    "Tiny-Q2_K.gguf",
    "Tiny-Q2_K_L.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "Q8_0/Tiny-Q8_0-00001-of-00002.gguf",
    "Q8_0/Tiny-Q8_0-00002-of-00002.gguf",
    "mtp-Q4_K_M.gguf",
    "imatrix.gguf",
    "mmproj-F32.gguf",
    "mmproj-F16.gguf",
)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Keeps the tests from this machine's own Ollama."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "SERVICE_STORES", (str(tmp_path / "service"),))
    return tmp_path / "home" / ".ollama" / "models"


def touched(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"GGUF")
    return folder


def hub_of(tmp_path, monkeypatch, names, repository=REPOSITORY):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    snapshot = tmp_path / "hub" / f"models--{repository.replace('/', '--')}" / "snapshots" / "0123abcd"
    hub = PretendHub(touched(tmp_path / "repository", *names), snapshot, monkeypatch)
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    return hub


def pulled(store, place, **layers):
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


@pytest.mark.parametrize("name", ["model.gguf", "MODEL.GGUF", "no extension", "ünï:code.bin"])
def test_a_file_is_known_by_its_content(tmp_path, llama, name):
    path = llama.write(tmp_path / name)
    (tmp_path / "generation_config.json").write_text("{}")
    checkpoint = Checkpoint(str(path))
    assert Weights(checkpoint).files == [path]
    assert checkpoint.find("generation_config.json") is None


def test_any_part_or_the_folder_leads_to_all_parts(tmp_path, llama):
    llama.write(tmp_path / "model.gguf", tensors_per_part=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    for name in (*parts, tmp_path):
        assert Weights(Checkpoint(name)).files == parts
    parts[0].unlink()
    with pytest.raises(ForedraftError, match=r"00001-of-00003\.gguf is missing, which is part 1 of 3"):
        Checkpoint(tmp_path)


def test_a_folder_of_several_models_needs_a_tag(tmp_path, monkeypatch):
    folder = touched(tmp_path / "models", "a-Q4_K_M.gguf", "a.q8_0.gguf", "._a-Q4_K_M.gguf", "mmproj-a-f16.gguf")
    with pytest.raises(ForedraftError, match=r"holds several models; .* one of Q4_K_M, Q8_0$"):
        find_gguf(folder)
    with pytest.raises(ForedraftError, match="has no GGUF with the tag Q4_K;"):
        find_gguf(f"{folder}:Q4_K")
    monkeypatch.chdir(tmp_path)
    name = lasting("models:Q8_0")
    monkeypatch.chdir(folder)
    assert find_gguf(name).path == folder / "a.q8_0.gguf"


def test_safetensors_go_before_a_gguf_beside_them(tmp_path, tiny_llama):
    assert Checkpoint(touched(tiny.edited_copy(tiny_llama, tmp_path / "both"), "model.gguf")).gguf is None
    assert find_gguf(touched(tmp_path / "no weights", "config.json", "model.gguf"))


@pytest.mark.parametrize(
    ("others", "projector"),
    [
        (["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "gemma-4b-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-gemma-4b-Q8_0.gguf", "mmproj-qwen-f16.gguf", "qwen-Q4_0.gguf"], "mmproj-gemma-4b-Q8_0.gguf"),
        (["gemma-4b.mmproj-f16.gguf"], "gemma-4b.mmproj-f16.gguf"),
        (["mmproj-F16.gguf", "qwen-Q4_0.gguf"], None),
        (["mmproj-qwen-f16.gguf"], None),
    ],
)
def test_a_projector_beside_a_file_is_taken_only_if_it_can_be_no_other_models(tmp_path, others, projector):
    found = find_gguf(touched(tmp_path, "gemma-4b-Q4_K_M.gguf", *others) / "gemma-4b-Q4_K_M.gguf").projector
    assert (found and found.name) == projector


def test_a_link_keeps_its_name_and_so_its_parts(tmp_path, monkeypatch):
    (touched(tmp_path, "blobs/0a1b") / "m-00001-of-00002.gguf").symlink_to("blobs/0a1b")
    monkeypatch.chdir(tmp_path)
    assert lasting("m-00001-of-00002.gguf") == str(tmp_path.resolve() / "m-00001-of-00002.gguf")


def test_a_file_is_served_under_its_own_name(tmp_path):
    touched(tmp_path, "Tiny-1.5B-Q8_0-00001-of-00002.GGUF")
    assert served_name(tmp_path / "Tiny-1.5B-Q8_0-00001-of-00002.GGUF") == "Tiny-1.5B-Q8_0"
    for name in (str(tmp_path), f"{REPOSITORY}:Q4_K_M", "tiny:1b"):
        assert served_name(name) == name


@pytest.mark.parametrize("name", ["model.gguf", "models/model.gguf", "/no/where/model.gguf"])
def test_a_missing_file_is_not_sought_on_the_hub(tmp_path, monkeypatch, name):
    hub = hub_of(tmp_path, monkeypatch, LISTED)
    with pytest.raises(ForedraftError, match=f"the file {name} does not exist"):
        Checkpoint(name)
    assert (hub.asked, hub.lists) == ([], 0)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (f"{REPOSITORY}:Q4_K_M", ["Tiny-Q4_K_M.gguf"]),
        (REPOSITORY, ["Tiny-Q4_K_M.gguf"]),
        (f"hf.co/{REPOSITORY}", ["Tiny-Q4_K_M.gguf"]),
        (f"huggingface.co/{REPOSITORY}:latest", ["Tiny-Q4_K_M.gguf"]),
        (f"hf.co/{REPOSITORY}:q2_k", ["Tiny-Q2_K.gguf"]),
        (f"{REPOSITORY}:F16", ["Tiny-F16.gguf"]),
        (f"{REPOSITORY}:Q4_K_XL", ["Tiny-UD-Q4_K_XL.gguf"]),
        (f"{REPOSITORY}:UD-Q4_K_M", ["Tiny-UD-Q4_K_M.gguf"]),
        (f"{REPOSITORY}:Tiny-BF16.gguf", ["Tiny-BF16.gguf"]),
        (f"https://huggingface.co/{REPOSITORY}/resolve/main/Tiny-F16.gguf?download=true", ["Tiny-F16.gguf"]),
        (f"{REPOSITORY}:Q8_0", ["Q8_0/Tiny-Q8_0-00001-of-00002.gguf", "Q8_0/Tiny-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_only_the_named_files_are_fetched_and_only_once(tmp_path, monkeypatch, name, files):
    hub = hub_of(tmp_path, monkeypatch, LISTED)
    source = find_gguf(name)
    assert (source.path, source.projector) == (hub.snapshot / files[0], hub.snapshot / "mmproj-F16.gguf")
    assert hub.downloaded() == {*files, "mmproj-F16.gguf"}
    hub.asked, hub.lists = [], 0
    assert find_gguf(name) == source
    assert (hub.asked, hub.lists) == ([], 0)


@pytest.mark.parametrize(("listed", "usual"), [(["a-Q2_K.gguf", "a-Q8_0.gguf"], "a-Q8_0.gguf"), (["a.gguf"], "a.gguf")])
@pytest.mark.parametrize("repository", [REPOSITORY, "nobody/tiny"])
def test_a_repository_without_the_usual_file(tmp_path, monkeypatch, llama, repository, listed, usual):
    hub = hub_of(tmp_path, monkeypatch, listed, repository)
    llama.write(hub.repository / usual)
    assert Checkpoint(repository).gguf.container.path == hub.snapshot / usual
    hub.asked, hub.lists = [], 0
    assert Checkpoint(repository).config["hidden_size"] == 64
    assert (hub.asked, hub.lists) == ([], 0)


def test_a_cached_file_stands_in_for_the_usual_one_only_offline_and_says_so(tmp_path, monkeypatch, caplog):
    hub = hub_of(tmp_path, monkeypatch, LISTED)
    find_gguf(f"{REPOSITORY}:Q2_K")
    hub.online = False
    assert find_gguf(REPOSITORY).path.name == "Tiny-Q2_K.gguf"
    assert "so Tiny-Q2_K.gguf is used" in caplog.text
    with pytest.raises(ForedraftError, match=r"is not downloaded, .* \(no route\)"):
        find_gguf(f"{REPOSITORY}:F16")
    hub.online = True
    assert find_gguf(REPOSITORY).path.name == "Tiny-Q4_K_M.gguf"


def test_a_repository_with_safetensors_too_gives_its_gguf_only_for_a_tag(tmp_path, monkeypatch):
    hub_of(tmp_path, monkeypatch, ["config.json", "model.safetensors", "a-Q4_K_M.gguf"], "nobody/tiny")
    assert find_gguf("nobody/tiny:Q4_K_M")
    assert find_gguf("nobody/tiny") is None


def test_an_interrupted_download_goes_on(tmp_path, monkeypatch):
    hub = hub_of(tmp_path, monkeypatch, LISTED)
    touched(hub.snapshot, "Q8_0/Tiny-Q8_0-00001-of-00002.gguf")
    find_gguf(f"{REPOSITORY}:Q8_0")
    assert "Q8_0/Tiny-Q8_0-00002-of-00002.gguf" in hub.downloaded()


def test_a_wrong_tag_is_answered_with_the_right_ones(tmp_path, monkeypatch):
    hub = hub_of(tmp_path, monkeypatch, LISTED)
    with pytest.raises(ForedraftError, match=r"tag Q4_K; use one of Q8_0, BF16, F16, Q2_K, .* UD-Q4_K_XL$"):
        find_gguf(f"{REPOSITORY}:Q4_K")
    assert not hub.downloaded()


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny", "registry.ollama.ai/library/tiny/latest"),
        ("Tiny3.2:1b-q4_k_m", "registry.ollama.ai/library/tiny3.2/1b-q4_K_M"),
        ("someone/tiny:1b", "registry.ollama.ai/someone/tiny/1b"),
        ("example.com:5000/someone/tiny", "example.com:5000/someone/tiny/latest"),
        (f"hf.co/{REPOSITORY}", f"hf.co/{REPOSITORY}/latest"),
        (f"{REPOSITORY}:Q8_0", f"hf.co/{REPOSITORY}/Q8_0"),
    ],
)
def test_ollamas_names(tmp_path, monkeypatch, store, name, place):
    hub = hub_of(tmp_path, monkeypatch, LISTED)
    pulled(store, place, model=b"GGUF right")
    pulled(store, f"{place}-other", model=b"GGUF wrong")
    assert find_gguf(name).path.read_bytes() == b"GGUF right"
    assert not hub.lists


def test_ollamas_stores_in_their_order(tmp_path, monkeypatch, store):
    with pytest.raises(ForedraftError, match="tiny:1b is no file, and is not in Ollama's store; see `ollama list`"):
        Checkpoint("tiny:1b")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "moved"))
    for each in (tmp_path / "service", store, tmp_path / "moved"):
        pulled(each, "registry.ollama.ai/library/tiny/1b", model=b"GGUF")
        assert find_gguf("tiny:1b").path.parent == each / "blobs"


def test_a_store_that_may_not_be_read_is_named(tmp_path, monkeypatch):
    def listdir(path):
        raise PermissionError if "service" in str(path) else FileNotFoundError

    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(ForedraftError, match=r"you may not read .*service, so join the group ollama"):
        find_gguf("tiny:1b")


def test_ollamas_layers_are_passed_on_or_named(store, caplog):
    layers = {"params": b'{"top_k": 3}', "system": "Sé brief".encode(), "template": b"{{ .Prompt }}", "license": b"MIT"}
    files = {"model": b"GGUF", "projector": b"GGUF sees", "adapter": b"GGUF tuned", "draft": b"GGUF guesses"}
    pulled(store, "registry.ollama.ai/library/tiny/latest", **layers, **files, messages=b"[]")
    source = find_gguf("tiny")
    assert (source.parameters, source.system, source.template) == ({"top_k": 3}, "Sé brief", "{{ .Prompt }}")
    assert [path.read_bytes() for path in (source.projector, *source.adapters)] == [b"GGUF sees", b"GGUF tuned"]
    draft, messages = caplog.messages
    assert "'draft', which is not used; try it with --drafter" in draft
    assert "'messages', which is not used" in messages


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../../x"}]}', "damaged"),
        ('{"layers": null}', "cloud and MLX models"),
        (None, "a part of tiny, is missing"),
    ],
)
def test_a_broken_ollama_model(store, manifest, cause):
    path = pulled(store, "registry.ollama.ai/library/tiny/latest", model=b"GGUF")
    if manifest:
        path.write_text(manifest)
    else:
        next((store / "blobs").iterdir()).unlink()
    with pytest.raises(ForedraftError, match=cause):
        find_gguf("tiny")


def test_an_ollama_model_replies_like_its_file(tmp_path, store, llama):
    path = llama.quantised("Q8_0").write(tmp_path / "model.gguf")
    pulled(store, "registry.ollama.ai/library/tiny/1b", model=path.read_bytes())
    first, second = (LLM(name, drafter="none").generate("Hello", greedy(5))[0].token_ids for name in ("tiny:1b", path))
    assert first == second != []
