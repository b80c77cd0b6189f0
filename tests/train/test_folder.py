import os
import signal
import subprocess
import sys

import pytest

from foredraft.errors import TrainingError
from foredraft.prompt_files import Prompt
from foredraft.train.folder import RunFolder


def open_run(out, raw=False):
    return RunFolder(out, [Prompt.of_text(0, "a")], {"model": "é", "raw": raw})


@pytest.fixture
def record(tmp_path):
    with open_run(tmp_path).claimed():
        return tmp_path / "training" / "run.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_an_editor_saved_again_is_read(tmp_path, record, encoding):
    record.write_text(record.read_text(), encoding=encoding, newline="\r\n")
    open_run(tmp_path)
    with pytest.raises(TrainingError, match="without --raw"):
        open_run(tmp_path, raw=True)


@pytest.mark.parametrize(
    ("content", "cause"), [('{\n"raw": no}', "line 2"), ("[]", "no JSON object"), ("[" * 100_000, "recursion")], ids=len
)
def test_a_damaged_record_is_refused_with_its_cause(tmp_path, record, content, cause):
    record.write_text(content)
    with pytest.raises(TrainingError, match=f"run.json is damaged .*{cause}"):
        open_run(tmp_path)


def test_a_run_that_came_while_the_model_loaded_is_not_taken_over(tmp_path):
    late = open_run(tmp_path, raw=True)
    with open_run(tmp_path).claimed():
        pass
    with pytest.raises(TrainingError, match="without --raw"), late.claimed():
        pass


@pytest.mark.parametrize("name", ["model", "training/progress", "training/held-out-0000001"])
def test_what_a_kill_during_a_save_leaves_is_removed_and_no_more(tmp_path, record, name):
    script = """
import pathlib, resource, signal, sys, numpy, safetensors.numpy
from foredraft.files import replacing
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with replacing(pathlib.Path(sys.argv[1])) as temporary:
    safetensors.numpy.save_file({"a": numpy.zeros(1000)}, temporary)
"""
    for users in (
        ".gitignore",
        ".tmp_notes",
        ".tmp.jsonl",
        ".tmpconfig",
        ".tmpbackup",
        ".data.zip.partial",
        ".backup.pt.partial",
    ):
        (tmp_path / users).touch()
        os.utime(tmp_path / users, (0, 0) if users == ".tmpconfig" else (2**32, 2**32))
    before, saved = set(tmp_path.rglob("*")), tmp_path / f"{name}.safetensors"
    assert subprocess.run([sys.executable, "-c", script, saved]).returncode == -signal.SIGXFSZ
    assert set(tmp_path.rglob("*")) > before
    with open_run(tmp_path).claimed():
        assert set(tmp_path.rglob("*")) == before


def test_an_unfinished_card_says_nothing_of_the_files_beside_it(tmp_path, record):
    for name in (".README.md.partial", ".tmpbackup"):
        (tmp_path / name).touch()
    with open_run(tmp_path).claimed():
        assert [path.name for path in tmp_path.glob(".*")] == [".tmpbackup"]


@pytest.mark.parametrize("exported", [False, True])
def test_init_is_advised_only_where_there_is_a_drafter(tmp_path, record, exported):
    record.write_text('{"format_version": 99}')
    if exported:
        (tmp_path / "config.json").touch()
    with pytest.raises(TrainingError, match="format version 99") as refusal:
        open_run(tmp_path)
    assert ("--init" in str(refusal.value)) == exported
