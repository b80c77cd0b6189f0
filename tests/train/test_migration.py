"""A run of format version 2 leaves its drafter's folder whole, wherever that is stopped."""

import errno
import fcntl
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from foredraft.core.errors import TrainingError
from foredraft.train.folder import RunFolder, beside
from foredraft.train.old_prompts import pool_for_run
from foredraft.train.prompt_pool import BUILT_IN

RELEASED = Path(__file__).parents[1] / "data" / "released"
OLD_RUN = RELEASED / "runs" / "0.1.0-dspark" / "training"
OLD_RECORD = json.loads((OLD_RUN / "run.json").read_text())
DIGESTS = json.loads((RELEASED / "prompt-files" / "digests.json").read_text())


def old_run(parent):
    shutil.copytree(OLD_RUN, parent / "out" / "training")
    return parent / "out"


def migrate(out, run_folder=None):
    folder = RunFolder(out, run_folder)
    folder.tie_to_job(OLD_RECORD["prompts"], {"raw": False})
    with folder.claimed():
        return folder


def tensors_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def stopping(monkeypatch, calls_left, *, other_disk):
    """From some moment on, nothing more happens to the disk, as after a kill."""

    def wrapped(name, call):
        def change(*arguments, **options):
            if next(calls_left) <= 0:
                raise KeyboardInterrupt
            if other_disk and name == "rename" and Path(arguments[1]).name == "out.training":
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            return call(*arguments, **options)

        return change

    for name in ("mkdir", "rename", "replace", "rmdir", "symlink", "unlink"):
        monkeypatch.setattr(os, name, wrapped(name, getattr(os, name)))


@pytest.mark.parametrize("layout", ["one disk", pytest.param("two disks", marks=pytest.mark.slow), "a link"])
def test_a_move_that_is_stopped_at_any_moment_loses_nothing(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for num_calls in itertools.count():
        out, finished = old_run(tmp_path / str(num_calls)), False
        if layout == "a link":
            (out / "training").rename(out.parent / "scratch")
            (out / "training").symlink_to("../scratch")
        with monkeypatch.context() as patch:
            stopping(patch, itertools.count(num_calls, -1), other_disk=layout == "two disks")
            try:
                finished = migrate(out)
            except KeyboardInterrupt:
                assert tensors_in(RunFolder(out).state) == tensors_in(OLD_RUN)
        folder = migrate(out)
        assert (folder.state, tensors_in(folder.state)) == (beside(out), tensors_in(OLD_RUN))
        assert folder.record.items() >= (OLD_RECORD | {"format_version": 3, "first_format_version": 2}).items()
        assert [path.name for path in out.iterdir()] == [".run-id"]
        assert [path.name for path in folder.state.glob(".*")] == [".lock"]
        shutil.rmtree(out.parent)
        if finished:
            break
    assert num_calls > 8


def test_a_run_that_its_user_moved_out_resumes(tmp_path):
    out = old_run(tmp_path)
    (out / "config.json").write_text("{}")
    (out / "training").rename(beside(out))
    assert tensors_in(migrate(out).state) == tensors_in(OLD_RUN)


def test_a_run_moves_to_the_folder_that_is_named_with_whatever_its_user_put_in_it(tmp_path):
    out = old_run(tmp_path)
    (out / "training" / "logs").mkdir()
    (out / "training" / "logs" / "first.txt").write_text("kept")
    (tmp_path / "volume").mkdir()
    migrate(out, tmp_path / "volume")
    assert tensors_in(tmp_path / "volume") == tensors_in(OLD_RUN)
    assert (tmp_path / "volume" / "logs" / "first.txt").read_text() == "kept"


def test_neither_of_two_runs_gives_way_to_the_other(tmp_path):
    out = old_run(tmp_path)
    shutil.copytree(OLD_RUN, beside(out))
    with pytest.raises(TrainingError, match="each hold a run"):
        migrate(out)


def test_a_run_is_not_moved_while_it_is_in_use(tmp_path):
    out = old_run(tmp_path)
    with (out / "training" / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(TrainingError, match="another run is using"):
            migrate(out)
    assert json.loads((out / "training" / "run.json").read_text()) == OLD_RECORD


def test_the_names_in_an_old_export_go_with_the_run(tmp_path):
    out, model = old_run(tmp_path), tmp_path / "merger" / "model"
    model.mkdir(parents=True)
    (out / "training" / "run.json").write_text(json.dumps(OLD_RECORD | {"model": str(model)}))
    (out / "config.json").write_text(json.dumps({"block_size": 7, "foredraft": {"target": str(model)}}))
    (out / "README.md").write_text("foredraft train --prompts merger.jsonl")
    migrate(out)
    assert not any("merger" in path.read_text() for path in out.iterdir())
    assert json.loads((out / "config.json").read_text()) == {"block_size": 7, "foredraft": {"target_folder": "model"}}
    assert (beside(out) / "former-card.md").read_text() == "foredraft train --prompts merger.jsonl"


@pytest.mark.parametrize("name", ["table.csv", "records.jsonl", "lines.txt"])
@pytest.mark.parametrize("versions", [{"format_version": 2}, {"format_version": 3, "first_format_version": 2}])
def test_a_run_goes_on_with_its_prompts_as_it_first_read_them(name, versions, caplog):
    paths = [RELEASED / "prompt-files" / name]
    assert pool_for_run(paths, versions | {"prompts": DIGESTS[name]}).digest == DIGESTS[name]
    is_read_otherwise = pool_for_run(paths, {}).digest != DIGESTS[name]
    assert ("as it first read them" in caplog.text) == is_read_otherwise


def test_the_built_in_prompts_are_those_of_old_runs():
    assert pool_for_run(BUILT_IN, {}).digest == DIGESTS["built-in"]
