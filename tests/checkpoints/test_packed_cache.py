"""A second load gives the first one's logits without reading a matrix, whatever has happened to the files."""

import errno
import gc
import json
import logging
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from foredraft.checkpoints import packed_cache
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.packed_file import PackedWriter
from foredraft.checkpoints.weights import Weights
from foredraft.core import read_ahead
from foredraft.core.cache_entries import Kind, listed_entries
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.formats import Format
from tests.checkpoints.test_grouped import SIZES, save_both
from tests.checkpoints.test_quantised_targets import KINDS, TOKENS, WHOLE_GROUPS, saved
from tests.ops.weights import weight_in
from tests.support import gguf_models, tiny
from tests.support.engines import logits_in_chunks
from tests.support.proposals import ragged_run


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_cache, "LEAST_BYTES", 0)
    return tmp_path / "cache"


@pytest.fixture
def read(monkeypatch):
    """The names of the matrices that have been read."""
    names, weight = [], Weights.weight
    monkeypatch.setattr(Weights, "weight", lambda self, name, **how: names.append(name) or weight(self, name, **how))
    return names


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("original"))


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def target(folder, weights="int8", **options):
    return load(EngineConfig(model=folder, drafter="none", weights=weights, **options)).target


def logits(folder, weights="int8", **options):
    return logits_of(target(folder, weights, **options))


def logits_of(target):
    return logits_in_chunks(target, TOKENS[:8], 8)[0]


def copies():
    return [path for entry in listed_entries() if entry.kind is Kind.WEIGHTS for path in entry.path.glob("packed")]


@pytest.mark.parametrize("kind", KINDS)
def test_each_way_to_load_has_a_copy_from_which_no_matrix_is_read_again(tmp_path, read, kind):
    model = saved(tmp_path / "model", kind)
    ways = [{"weights": "bf16"}, {"weights": "int8"}, {"weights": "int4", "backend": "torch"}]
    first = [logits(model, **way) for way in ways]
    read.clear()
    for way, expected in zip(ways, first, strict=True):
        assert torch.equal(logits(model, **way), expected)
    assert not read


def test_a_gguf_has_a_copy_for_each_layout_of_panels(tmp_path, read, monkeypatch):
    contents = gguf_models.converted(tiny.target(**WHOLE_GROUPS))
    mixed = {name: tensor for name, tensor in contents.quantised("Q4_1").tensors.items() if "_up" in name}
    file = contents.quantised("Q8_0").edited(tensors=mixed).write(tmp_path / "model.gguf")
    first = {}
    for isa in 2 * [supported_instruction_sets()[0], "portable"]:
        read.clear()
        monkeypatch.setenv("FOREDRAFT_ISA", isa)
        found = logits(file, "auto")
        assert bool(read) == (isa not in first)
        assert torch.equal(found, first.setdefault(isa, found))


def test_columns_keep_their_order(model):
    ops, weights, name = CpuOps(1), Weights(Checkpoint(model)), "model.layers.0.mlp.up_proj.weight"
    inputs, sources = torch.randn(3, 96), torch.randperm(96)
    weight = weight_in(Format.Q8_0, weights.numbers(name)).permuted(sources)
    assert weight.order is not None
    for give in (lambda: weight, lambda: pytest.fail("read again")):
        with packed_cache.PackedCache(ops, weights, {name: weight.shape}, {name: weight.format}).packing() as packing:
            assert torch.equal(packing.matrix(ops, name, give)(inputs), ops.pack([weight])(inputs))


@pytest.mark.parametrize("method", ["dflash2", "eagle3"])
def test_a_drafter_and_its_copy_of_the_head_are_kept_too(tiny_llama, tiny_family, read, method):
    def proposals():
        run = ragged_run(tiny_llama, tiny_family[method], 1, weights="int8", draft_weights="int4")
        return [proposal for _, _, proposal in run]

    first = proposals()
    read.clear()
    assert proposals() == first
    assert not read


@pytest.mark.thorough
def test_each_rank_has_its_own(model, read):
    results = []
    for _ in range(2):
        read.clear()
        sharded = target(model, tensor_parallel_size=2)
        results.append(logits_of(sharded))
        sharded.group.close()
    assert (torch.equal(*results), read) == (True, [])


def keeping_the_time(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "emptied": lambda path: keeping_the_time(path, b""),
    "cut off": lambda path: keeping_the_time(path, path.read_bytes()[:-1000]),
    "shortened": lambda path: keeping_the_time(path, path.read_bytes()[1000:]),
    "written to": lambda path: path.write_bytes(bytes(1000) + path.read_bytes()[1000:]),
    "left half written": lambda path: path.rename(path.with_name(".packed.1234.partial")),
}


def test_a_damaged_copy_is_made_again(model, read):
    first = logits(model)
    for damage in DAMAGE.values():
        (path,) = copies()
        damage(path)
        for is_read in (True, False):
            read.clear()
            assert (torch.equal(logits(model), first), bool(read)) == (True, is_read)
    assert not list(path.parent.glob("*.partial"))


def with_one_row_changed(folder, other):
    name = "model.layers.2.mlp.up_proj.weight"
    matrix = tiny.load_file(folder / "model.safetensors")[name].clone()
    matrix[5] *= -9
    return tiny.edited_copy(folder, other, tensors={name: matrix})


def test_other_weights_of_the_same_size_and_time_answer_and_take_the_old_ones_room(model, tmp_path, cache):
    before = logits(model)
    other = with_one_row_changed(model, tmp_path / "other")
    keeping_the_time(model / "model.safetensors", (other / "model.safetensors").read_bytes())
    gc.collect()
    after = logits(model)
    assert not torch.equal(after, before)
    assert len(copies()) == 1
    shutil.rmtree(cache)
    assert torch.equal(after, logits(other))


def test_corrected_settings_beside_the_weights_take_effect(tmp_path):
    source = tiny.save_target(tmp_path / "source", tiny.target(**SIZES).half())
    right, _ = save_both(tmp_path, source, "gptq v1 of 8 bits")
    older = tiny.edited_copy(right, tmp_path / "older", {"quantization_config": None})
    for format in ("gptq_v2", "gptq"):  # their zero points differ by one
        (older / "quantize_config.json").write_text(json.dumps({"bits": 8, "group_size": 64, "format": format}))
        assert torch.equal(logits(older, "auto"), logits(right, "auto")) == (format == "gptq")


def test_weights_that_change_during_a_load_are_not_kept(model, monkeypatch):
    add = PackedWriter.add
    monkeypatch.setattr(PackedWriter, "add", lambda *given: (model / "model.safetensors").chmod(0o600) or add(*given))
    target(model)
    assert not copies()


def test_another_version_of_ours_packs_anew(model, read, monkeypatch):
    logits(model)
    gc.collect()
    monkeypatch.setattr(packed_cache, "code_hash", lambda: "another")
    read.clear()
    logits(model)
    assert (bool(read), len(copies())) == (True, 1)


def test_other_kernels_are_another_version_wherever_they_lie(tmp_path, monkeypatch):
    def hash_with(kernels):
        (tmp_path / "native.so").write_bytes(kernels)
        return packed_cache.code_hash.__wrapped__()

    monkeypatch.setattr("foredraft.ops._native.__spec__.origin", str(tmp_path / "native.so"))
    assert hash_with(b"old") == hash_with(b"old") != hash_with(b"new")


def test_a_touched_copied_or_moved_model_is_hashed_once_and_not_packed_again(model, tmp_path, read, monkeypatch):
    hashed, content_hash = [], packed_cache._content_hash
    monkeypatch.setattr(packed_cache, "_content_hash", lambda files: hashed.append(files) or content_hash(files))
    first = logits(model)
    read.clear()
    os.utime(model / "model.safetensors", (1, 1))
    for folder in (model, model, shutil.copytree(model, tmp_path / "copy")):
        assert torch.equal(logits(folder), first)
    assert torch.equal(logits(model.rename(tmp_path / "moved")), first)
    assert (read, len(hashed), len(copies())) == ([], 3, 1)


def test_containers_that_mount_other_models_at_one_path_keep_each_others_copies(model, tmp_path):
    logits(model)
    gc.collect()
    logits(with_one_row_changed(model.rename(tmp_path / "out of sight"), model))
    assert len(copies()) == 2


def test_of_two_loads_at_once_one_writes(model, monkeypatch):
    meanwhile, finish = [], PackedWriter.finish
    monkeypatch.setattr(PackedWriter, "finish", lambda self: meanwhile.append(target(model)) or finish(self))
    first = target(model)
    (second,) = meanwhile
    assert (bool(first.cached_as), bool(second.cached_as), len(copies())) == (True, False, 1)
    assert torch.equal(logits_of(first), logits_of(second))


def test_a_running_model_holds_its_entry_and_outlasts_its_removal(model, cache):
    first = logits(model)
    gc.collect()
    running = target(model)
    assert [entry.remove() for entry in listed_entries() if entry.kind is Kind.WEIGHTS] == [False]
    shutil.rmtree(cache)
    assert torch.equal(logits_of(running), first)


def test_the_copy_that_was_used_last_is_read_ahead(model, monkeypatch):
    target(model, "bf16")
    gc.collect()
    (other,) = copies()
    os.utime(other.with_name("foredraft-entry.json"), (1, 1))
    target(model)
    touched, touch = [], read_ahead._touch
    monkeypatch.setattr(read_ahead, "_touch", lambda path: touch(path) or touched.append(path))
    for name in (model, "org/unknown"):
        read_ahead.read_ahead(name).join()
    assert touched == [path for path in copies() if path != other]


def test_an_interrupted_load_keeps_nothing(model, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(PackedWriter, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        target(model)
    assert not list(cache.rglob("*packed*"))


def unwritable(monkeypatch, cache):
    cache.touch()


def filling_up(monkeypatch, cache):
    def write(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(packed_cache, "PackedWriter", lambda _: PackedWriter(SimpleNamespace(write=write)))


def nearly_full(monkeypatch, cache):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=9 * 10**9))


def limited(monkeypatch, cache):
    monkeypatch.setenv("FOREDRAFT_CACHE_GB", "0.00005")


@pytest.mark.parametrize("hinder", [unwritable, filling_up, nearly_full, limited])
def test_a_copy_that_cannot_be_kept_costs_one_line(model, cache, monkeypatch, caplog, hinder):
    expected = logits(model)
    shutil.rmtree(cache)
    hinder(monkeypatch, cache)
    with caplog.at_level(logging.INFO):
        assert torch.equal(logits(model), expected)
    assert (caplog.text.count("FOREDRAFT_CACHE"), list(cache.rglob("*packed*"))) == (1, [])


def test_loads_that_would_gain_little_get_no_copy(model, cache, monkeypatch):
    num_bytes = target(model, "fp32", backend="torch").weight_bytes
    monkeypatch.setenv("FOREDRAFT_CACHE_GB", str(3 * num_bytes / 1e9))
    target(model, "fp32")
    monkeypatch.setattr(packed_cache, "LEAST_BYTES", 1 << 20)
    target(model)
    assert not cache.exists()


def test_pull_prepares_a_model_and_its_drafter(foredraft, pair, read):
    options = [*pair, "--weights", "int8", "--draft-weights", "int4"]
    outcome = foredraft("pull", *options)
    assert (outcome.status, "is ready" in outcome.out, "from the cache" in outcome.out) == (0, True, True)
    read.clear()
    assert (foredraft("generate", "Hi", "--max-tokens", 2, *options).status, read) == (0, [])
