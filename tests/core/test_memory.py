import os

import pytest

from foredraft.core import memory
from foredraft.core.memory import available_bytes

VERSION_1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/jobs/one\n",
    "sys/fs/cgroup/memory/jobs/one/memory.limit_in_bytes": "9000",
    "sys/fs/cgroup/memory/jobs/one/memory.stat": "total_cache 7000\ntotal_rss 1000\n",
}
VERSION_2_LIMITED_ABOVE = {
    "proc/self/cgroup": "0::/jobs/one\n",
    "sys/fs/cgroup/jobs/one/memory.max": "max",
    "sys/fs/cgroup/jobs/one/memory.stat": "anon 5\n",
    "sys/fs/cgroup/jobs/memory.max": "9000",
    "sys/fs/cgroup/jobs/memory.stat": "anon 1000\nfile 7000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2_LIMITED_ABOVE])
def test_a_containers_limit_counts(tmp_path, files):
    assert available_bytes(tmp_path) > 1e8
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_bytes(tmp_path) == 8000


def test_mapped_weights_are_not_free(tmp_path):
    stat = {"sys/fs/cgroup/jobs/memory.stat": "anon 1000\nfile_mapped 5000\n"}
    for name, content in (VERSION_2_LIMITED_ABOVE | stat | {"proc/meminfo": "FilePmdMapped:  2 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_bytes(tmp_path) == 8000 - 2048


@pytest.mark.parametrize("huge_share", [0, 2], ids=["mapped", "copied"])
def test_a_files_bytes_outlast_the_file(tmp_path, monkeypatch, huge_share):
    monkeypatch.setattr(memory, "_LEAST_HUGE_SHARE", huge_share)
    monkeypatch.setattr(memory, "_READ_BYTES", 4096)
    (path := tmp_path / "file").write_bytes(content := os.urandom(10_000))
    with path.open("rb") as file:
        found = memory.in_huge_pages(file.fileno(), 9_999)
        with pytest.raises(OSError, match="cut off"):
            memory.in_huge_pages(file.fileno(), 20_000)
    path.unlink()
    assert found.numpy().tobytes() == content[:-1]
