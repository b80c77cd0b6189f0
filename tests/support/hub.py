"""A hub of one repository, in place of huggingface_hub's functions that ask the network or its cache."""

import re
import shutil

import httpx2
import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


class PretendHub:
    """Like a mirror, it leaves no note in the cache of the files that do not exist."""

    NAME = "nobody/nothing"

    def __init__(self, repository, snapshot, monkeypatch):
        self.repository, self.snapshot, self.asked, self.online = repository, snapshot, [], True
        self.lists = 0
        snapshot.mkdir(parents=True)
        monkeypatch.setenv("FOREDRAFT_CACHE", str(snapshot.with_name("cache")))
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", self._cached)
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", self._look_up)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self._download)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", self._list)

    def downloaded(self):
        return set(_files_in(self.snapshot))

    def _list(self, name, revision=None):
        self.lists += 1
        if not self.online:
            raise httpx2.ConnectError("no route")
        return _files_in(self.repository)

    def _cached(self, name, filename, revision=None):
        return str(self.snapshot / filename) if (self.snapshot / filename).exists() else None

    def _look_up(self, url, timeout=None):
        self.asked.append(filename := re.sub(r".*/resolve/[^/]+/", "", url))
        if not self.online:
            raise httpx2.ConnectError("no route")
        if not (self.repository / filename).exists():
            raise HfHubHTTPError("Not Found", response=httpx2.Response(404, request=httpx2.Request("HEAD", url)))

    def _download(self, name, filename, revision=None):
        try:
            self._look_up(filename)
        except (HfHubHTTPError, httpx2.ConnectError) as error:
            raise LocalEntryNotFoundError("An error happened.") from error
        (self.snapshot / filename).parent.mkdir(exist_ok=True)
        return str(shutil.copy(self.repository / filename, self.snapshot / filename))


def _files_in(folder):
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
