"""A model's files, in a folder or on the Hugging Face hub, or its GGUF."""

import json
import logging
import math
import os
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from foredraft.checkpoints import adapters
from foredraft.checkpoints.gguf.finding import find_gguf
from foredraft.checkpoints.gguf.hub import Repository
from foredraft.checkpoints.gguf.model import GgufModel
from foredraft.checkpoints.gguf.source import Source
from foredraft.checkpoints.lora.adapter import Adapter
from foredraft.checkpoints.remembered import remembered
from foredraft.core.config import DEFAULT_MODEL, Name
from foredraft.core.errors import CheckpointError, OptionError, PromptError
from foredraft.core.text_files import decode_text

_log = logging.getLogger(__name__)

_PROBE_SECONDS = 10
_ADAPTER_PROBE_SECONDS = 2  # a model that is wholly cached must not keep its offline user waiting
_SECONDS_BETWEEN_PROBES = 30  # after one that failed
_ADAPTERS_SETTINGS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


class Checkpoint:
    """Hub files are fetched one by one as they are needed, all from the revision of `config.json`.

    A file that is already in the hub's cache is used without asking the network. A GGUF has a `config` like the
    others, and no files to `find`: whatever lies beside it may be another model's.
    """

    def __init__(self, name: Name, *, may_hold_adapter: bool = False) -> None:
        """An adapter's own folder may have an empty `config`. `open_target` joins it with its base."""
        self.name = os.fspath(name)
        self.adapter_sign: str | None = None  # the file that shows that it holds an adapter
        self.adapter: Adapter | None = None  # the one that is applied to it
        self.adapter_folder: Checkpoint | None = None  # whose settings go before its own
        self._may_hold_adapter = may_hold_adapter
        self._revision: str | None = None
        self._was_cached = False
        self._unreachable: set[str] = set()
        self._next_probe_at = -math.inf
        self.folder = Path(os.path.expanduser(self.name))
        found = find_gguf(name) or (self.folder if os.path.isdir(self.folder) else None)
        self._on_hub = found is None
        found = found or self._find_on_hub(is_path=not isinstance(name, str))
        self.folder = found.path.parent if isinstance(found, Source) else found
        self.gguf = GgufModel(found) if isinstance(found, Source) else None
        if isinstance(found, Source) and found.adapters and not may_hold_adapter:
            raise adapters.refusal(self.name, "a layer of Ollama's")
        self.config = self.gguf.config if self.gguf else self._read_config()

    def open_projector(self, choice: Name) -> None:
        """For a target. `choice` is the value of --mmproj."""
        if self.gguf:
            self.gguf.open_projector(choice)
            self.config = self.gguf.config
        elif choice != "auto":
            raise OptionError(f"--mmproj is for GGUF models, and {self.name} is none; leave it out")

    def _read_config(self) -> dict[str, Any]:
        if self._on_hub:
            self._revision = self.folder.name
        self.adapter_sign = self._adapter_sign()
        if self.adapter_sign and not self._may_hold_adapter:
            raise adapters.refusal(self.name, self.adapter_sign)
        if self.adapter_sign and not (self.folder / "config.json").is_file():
            return {}
        config = self.read_json("config.json")
        if config is None:
            raise CheckpointError(f"{self.name} has no config.json; name a model in the Hugging Face format")
        return config

    def find(self, filename: str) -> Path | None:
        if self.adapter_folder and filename in _ADAPTERS_SETTINGS and (own := self.adapter_folder.find(filename)):
            return own
        if self.gguf:
            return None
        path = self.folder / filename
        if self._on_hub and not path.is_file():
            self._download(filename)
        return path if path.is_file() else None

    def filenames(self) -> set[str]:
        """On the hub this asks the network, so it is for when the usual names have failed."""
        if self.gguf:
            return set()
        names = {path.name for path in self.folder.iterdir()}
        if self._on_hub and not self._unreachable:
            with suppress(Exception):  # a mirror may serve files and no lists
                names.update(huggingface_hub.list_repo_files(self.name, revision=self._revision))
        return names

    def lacking(self, filename: str, message: str) -> CheckpointError:
        """The error for a needed file that `find` did not give. `message` is for one that truly does not exist."""
        if filename in self._unreachable:
            message = f"{filename} of {self.name} is not downloaded, and huggingface.co is unreachable; go online"
        return CheckpointError(message)

    def warn_if_unreachable(self, filename: str) -> None:
        if filename in self._unreachable:
            _log.warning("huggingface.co is unreachable; if %s has a %s, it is not used", self.name, filename)

    def read_text(self, path: Path) -> str:
        try:
            return decode_text(path.read_bytes(), str(path))
        except (OSError, PromptError) as error:
            raise CheckpointError(str(error)) from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} cannot be read as JSON ({error}); fix it or download it again") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object; fix it or download it again")
        return content

    def _adapter_sign(self) -> str | None:
        found = next((name for name in adapters.FILES if (self.folder / name).exists()), None)
        return adapters.CONFIG_FILE if found is None and self._on_hub and self._hub_has_adapter() else found

    def _hub_has_adapter(self) -> bool:
        """The hub is asked until it has answered once for this revision, whose files never change."""
        if self._was_cached and self.name == DEFAULT_MODEL:  # it has none, and its start must not wait for a network
            return False

        def ask() -> bool:
            if not self._was_cached:
                return self.find(adapters.CONFIG_FILE) is not None
            try:
                url = huggingface_hub.hf_hub_url(self.name, adapters.CONFIG_FILE, revision=self._revision)
                huggingface_hub.get_hf_file_metadata(url, timeout=_ADAPTER_PROBE_SECONDS)
            except Exception as error:
                if _is_not_found(error):
                    return False
                raise ConnectionError from error
            return True

        known = huggingface_hub.try_to_load_from_cache(self.name, adapters.CONFIG_FILE, revision=self._revision)
        with suppress(ConnectionError):
            question = ["has an adapter", self.name, self._revision]
            return known is not huggingface_hub._CACHED_NO_EXIST and bool(remembered(question, ask, self.name))
        return False

    def _find_on_hub(self, is_path: bool) -> Path | Source:
        if os.path.exists(self.folder):
            raise CheckpointError(
                f"{self.name} is a file, but no GGUF; name the folder that holds config.json and the weights"
            )
        try:
            names = () if is_path else ("config.json", adapters.CONFIG_FILE)
            known = (huggingface_hub.try_to_load_from_cache(self.name, name) for name in names)
            cached = next((path for path in known if isinstance(path, str)), None)
        except hub_errors.HFValidationError:
            is_path = True
        if is_path:
            raise CheckpointError(f"the folder {self.name} does not exist; name a model's folder or its hub id")
        self._was_cached = cached is not None
        path = cached or self._download("config.json") or self._download(adapters.CONFIG_FILE)
        if not (found := Path(path).parent if path else Repository(self.name).usual()):
            raise self._not_found()
        return found

    def _download(self, filename: str) -> str | None:
        known = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self._revision)
        if known is huggingface_hub._CACHED_NO_EXIST:
            return None
        self._unreachable.discard(filename)
        if self._was_cached and not self._hub_answers(filename):
            self._unreachable.add(filename)
            return None
        try:
            return huggingface_hub.hf_hub_download(self.name, filename, revision=self._revision)
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.GatedRepoError as error:
            raise CheckpointError(f"{self.name} is gated; accept its terms on huggingface.co and log in") from error
        except hub_errors.RepositoryNotFoundError as error:
            raise self._not_found() from error
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
            if _is_not_found(error.__cause__):
                return None  # a mirror's 404 lacks the hub's error header, and the client takes it for an outage
            if self._was_cached and isinstance(error, hub_errors.LocalEntryNotFoundError):
                self._unreachable.add(filename)  # it may not exist at all, so only its user can tell if this matters
                return None
            reason = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise CheckpointError(
                f"{self.name} is not a folder, and its {filename} could not be fetched from huggingface.co ({reason}); "
                "check the name, your access and the network"
            ) from error

    def _hub_answers(self, filename: str) -> bool:
        """One short try. A download goes on trying for half a minute, and a cached model seldom needs the file."""
        if time.monotonic() < self._next_probe_at:
            return False
        try:
            url = huggingface_hub.hf_hub_url(self.name, filename, revision=self._revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
        except Exception as error:
            if not isinstance(error, hub_errors.HfHubHTTPError):
                self._next_probe_at = time.monotonic() + _SECONDS_BETWEEN_PROBES
                return False
        return True

    def _not_found(self) -> CheckpointError:
        return CheckpointError(
            f"{self.name} was not found, neither as a folder nor on huggingface.co; "
            "check the name, and log in if the model is private"
        )


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND
