"""A model in Ollama's store on this machine. A manifest lists its layers, each a file that is named by its hash."""

import json
import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from foredraft.checkpoints.gguf.source import Source
from foredraft.core.errors import CheckpointError

_log = logging.getLogger(__name__)

SERVICE_STORES = (  # of Ollama's installer, of the distributions' packages, and of the snap
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)

_DEFAULT_PLACE = ("registry.ollama.ai", "library")
_NAME = re.compile(r"(?P<place>(\w[\w.:-]*/)?(\w[\w.-]*/)?)(?P<model>\w[\w.-]*)(:(?P<tag>\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
_READ = ("model", "projector", "adapter", "params", "system", "template", "prompt")
_WITHOUT_EFFECT = ("license", "embed")  # Ollama does not act on them either


def stores() -> list[Path]:
    named = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(store)) for store in (named, "~/.ollama/models", *SERVICE_STORES) if store]


def find_in_ollama(name: str) -> Source | None:
    if not (parts := _NAME.fullmatch(name)):
        return None
    stated = parts["place"].split("/")[:-1]
    steps = ["manifests", *_DEFAULT_PLACE[: 2 - len(stated)], *stated, parts["model"], parts["tag"] or "latest"]
    for store in stores():
        if manifest := _in_any_case(store, steps):
            return _read(name, store, manifest)
    return None


def not_in_ollama(name: str) -> CheckpointError:
    if closed := next(filter(_is_closed, stores()), None):
        advice = f"you may not read {closed}, so join the group ollama, or set OLLAMA_MODELS to a copy"
    else:
        advice = "see `ollama list`, and set OLLAMA_MODELS if the store has been moved"
    return CheckpointError(f"{name} is no file, and is not in Ollama's store; {advice}")


def _is_closed(store: Path) -> bool:
    try:
        os.listdir(store)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _in_any_case(path: Path, steps: list[str]) -> Path | None:
    for step in steps:
        try:
            names = os.listdir(path)
        except OSError:
            return None
        path /= step if step in names else next((name for name in names if name.lower() == step.lower()), step)
    return path if os.path.isfile(path) else None


def _read(name: str, store: Path, manifest: Path) -> Source:
    try:
        layers = _layers(store, json.loads(manifest.read_bytes()))
        if len(layers["model"]) != 1 or len(layers["projector"]) > 1:
            raise CheckpointError(
                f"Ollama does not keep {name} as one GGUF, as with its cloud and MLX models; use another"
            )
        if missing := [path for kind in _READ for path in layers[kind] if not path.is_file()]:
            raise CheckpointError(f"{missing[0]}, a part of {name}, is missing; run `ollama pull {name}` again")
        source = Source(
            layers["model"][0],
            next(iter(layers["projector"]), None),
            parameters=dict(json.loads(_text(layers["params"]) or "{}") or {}),
            adapters=tuple(layers["adapter"]),
            system=_text(layers["system"]),
            template=_text(layers["prompt"] + layers["template"]),
        )
    except OSError as error:
        raise CheckpointError(f"Ollama's files for {name} cannot be read ({error})") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"Ollama's manifest or parameters of {name} are damaged; pull it again") from error
    for kind in sorted(layers.keys() - {*_READ, *_WITHOUT_EFFECT}):
        advice = f"; try it with --drafter {layers[kind][0]}" if kind == "draft" else ""
        _log.warning("Ollama's model %s has a layer of the type %r, which is not used%s", name, kind, advice)
    return source


def _layers(store: Path, manifest: Any) -> dict[str, list[Path]]:
    layers = defaultdict(list)
    for layer in manifest["layers"] or ():
        if not (digest := _DIGEST.fullmatch(layer["digest"])):
            raise ValueError("a layer has no digest")
        layers[layer["mediaType"].removeprefix(_LAYER_TYPE)].append(store / "blobs" / f"sha256-{digest[1]}")
    return layers


def _text(paths: list[Path]) -> str | None:
    """A later layer replaces an earlier one."""
    return paths[-1].read_bytes().decode() if paths else None
