import json
import shutil

import pytest

from foredraft.core.cache_entries import CacheEntry, Kind


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def kept(model, kind, size=10, detail=""):
    entry = CacheEntry(kind, [str(model), size], model, detail)
    with entry.writing("content") as temporary:
        temporary.write_bytes(bytes(size))
    return entry


def listed(foredraft):
    entries = map(json.loads, foredraft("cache", "--json").out.splitlines())
    return {(entry["model"], entry["kind"]) for entry in entries}


def test_the_list_has_each_models_entries_with_their_sizes(foredraft, cache):
    assert foredraft("cache").out.startswith(f"0 bytes in {cache}\n")
    assert not cache.exists()
    kept("org/one", Kind.WEIGHTS, 2_000_000, "q4_k")
    kept("org/two\x1b[2J", Kind.TABLE, 300_000)
    held = kept("org/one", Kind.DRAFTER, 500_000)
    outcome = foredraft("cache")
    assert outcome == foredraft("cache", "list")
    blocks = {line.split()[0]: line for line in outcome.out.replace("\n  ", " ").splitlines()}
    assert blocks["org/one"].split()[1:6] == ["weights", "(q4_k)", "2.0", "MB", "used"]
    assert blocks["org/one"].split()[-5:] == [held.kind.value, "500.0", "kB", "in", "use"]
    assert "300.0 kB" in blocks["org/two\\x1b[2J"]
    assert outcome.out.splitlines()[-2:] == [
        f"2.8 MB in {cache}",
        "2.0 MB can be rebuilt, and stays under 50.0 GB (FOREDRAFT_CACHE_GB)",
    ]


def test_entries_go_by_model_and_kind_but_none_in_use_and_nothing_foreign(foredraft, cache, tmp_path, monkeypatch):
    (model := tmp_path / "model").mkdir()
    for name in (model, "org/other"):
        kept(name, Kind.WEIGHTS)
        kept(name, Kind.TABLE)
    held = kept("org/running", Kind.WEIGHTS)
    (foreign := cache / "weights" / "mine.gguf").touch()
    shutil.rmtree(model)
    monkeypatch.chdir(tmp_path)
    assert foredraft("cache", "remove", "./model/").status == 0
    assert foredraft("cache", "remove", "org/other", "--kind", "tables").status == 0
    assert listed(foredraft) == {("org/other", "weights"), ("org/running", "weights")}
    outcome = foredraft("cache", "remove", "--all")
    assert (outcome.status, "org/running is in use" in outcome.err) == (2, True)
    assert set(foreign.parent.iterdir()) == {held.path, foreign}


@pytest.mark.parametrize("words", [[], ["org/one", "--all"], ["org/one", "org/typo"], ["--all", "--kind", "models"]])
def test_a_mistake_removes_nothing(foredraft, words):
    kept("org/one", Kind.DRAFTER)
    outcome = foredraft("cache", "remove", *words)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert listed(foredraft) == {("org/one", "drafters")}
