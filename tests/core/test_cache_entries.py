import os
import shutil

import pytest

from foredraft.core.cache_entries import CacheEntry, Kind, limit_bytes, listed_entries, make_room
from foredraft.core.errors import OptionError
from foredraft.core.files import stamps


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def kept(model, kind=Kind.WEIGHTS, size=1000):
    entry = CacheEntry(kind, model, model)
    with entry.writing("content") as temporary:
        temporary.write_bytes(bytes(size))
    return entry


def models():
    return [entry.model for entry in listed_entries()]


def age():
    for entry in listed_entries():
        os.utime(entry.path / "foredraft-entry.json", (0, entry.used_at - 10))


def test_the_limit_ends_the_least_recently_used_but_nothing_in_use_or_learned(monkeypatch):
    held = kept("held")
    for model, kind in [("table", Kind.TABLE), ("first", Kind.WEIGHTS), ("second", Kind.TOKENIZER)]:
        age()
        kept(model, kind)
    age()
    assert CacheEntry(Kind.WEIGHTS, "first", "first").use()
    age()
    monkeypatch.setenv("FOREDRAFT_CACHE_GB", "3.5e-6")
    kept("third")
    assert models() == ["held", "table", "first", "third"]
    assert not make_room(3000)
    assert len(models()) == 4, "nothing is removed in vain"
    held.release()
    assert make_room(3000)
    assert models() == ["table"]


def test_what_is_learned_is_private():
    entry = kept("model", Kind.DRAFTER)
    assert {path.stat().st_mode & 0o077 for path in [entry.path, *entry.path.iterdir()]} == {0}


def test_only_what_is_ours_is_listed_and_removed(cache, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "foredraft-entry.json").write_text("{}")
    (kept("model").path / "link").symlink_to(theirs)
    (cache / "weights" / ("0" * 24)).symlink_to(theirs)
    (cache / "weights" / ("1" * 24)).mkdir()
    shutil.copytree(theirs, cache / "weights" / "mine")
    (entry,) = listed_entries()
    assert entry.remove()
    assert {path.name for path in (cache / "weights").iterdir()} == {"0" * 24, "1" * 24, "mine"}
    assert (theirs / "foredraft-entry.json").exists()


def test_an_entry_can_be_written_after_its_cache_was_removed(cache):
    entry = kept("model", Kind.TABLE)
    shutil.rmtree(cache)
    assert not entry.use()
    with entry.writing("content"):
        pass
    assert [(each.model, each.is_in_use(), each.remove()) for each in listed_entries()] == [("model", True, False)]


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "inf"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("FOREDRAFT_CACHE_GB", text)
    with pytest.raises(OptionError, match="FOREDRAFT_CACHE_GB"):
        limit_bytes()


def test_stamps_tell_a_change_that_keeps_the_size_and_the_time(tmp_path):
    (path := tmp_path / "weights").write_bytes(content := bytes(1 << 20))
    before, status = stamps([path]), path.stat()
    assert stamps([path]) == before
    path.write_bytes(content[:-1] + b"x")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamps([path]) != before
