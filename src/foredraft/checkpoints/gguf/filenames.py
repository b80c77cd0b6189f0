"""What the names of the files in a folder or a repository tell: which are models, and which go with them."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from foredraft.core.model_names import PART_NAME, bare_name

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # those that llama.cpp takes for a repository with no tag

_PROJECTOR = "mmproj"
_DRAFTERS = ("mtp-", "dflash-", "eagle3-", "dspark-")
_OTHER_WEIGHTS = re.compile(r".*\.safetensors(\.index\.json)?|(pytorch|adapter)_model.*\.bin(\.index\.json)?")
_PRECISION = re.compile(r"(?<![a-z0-9])((ud-)?[it]?q\d\w*|b?fp?(16|32)|mxfp4\w*|nvfp4)(?![a-z0-9])")
_PROJECTOR_PRECISIONS = ("f16", "f32")  # best first; the tower runs in floating point


def has_other_weights(filenames: Iterable[str]) -> bool:
    """Those that transformers saved, which go before a GGUF beside them."""
    return any(map(_OTHER_WEIGHTS.fullmatch, filenames))


def models_among(filenames: Iterable[str]) -> list[str]:
    """Each by the name of its first part, with the plainest names first. Drafters count only where they are alone."""
    models = {
        part_names(name)[0] for name in _ggufs(filenames) if not _has(name, _PROJECTOR) and not _has(name, "imatrix")
    }
    targets = [name for name in models if not PurePosixPath(name).name.lower().startswith(_DRAFTERS)]
    return sorted(targets or models, key=lambda name: (len(name), name))


def tagged(models: Iterable[str], tag: str) -> str | None:
    """A tag is a whole word of a name, in any case, or the name itself."""
    word = re.compile(rf"(^|[-._/]){re.escape(part_names(tag)[0])}([-./]|$)", re.IGNORECASE)
    return next(filter(word.search, models), None)


def described(models: Iterable[str]) -> str:
    """The tags that tell them apart, for a message."""
    names = sorted(models)
    tags = [found[0].upper() if (found := _PRECISION.search(bare_name(name).lower())) else name for name in names]
    return ", ".join(tags if len(set(tags)) == len(tags) else names)


def part_names(filename: str) -> list[str]:
    """Those of all the parts that go with this one. An unsplit file has only its own."""
    if not (match := PART_NAME.fullmatch(filename)):
        return [filename]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers] or [filename]


def projector_of(model: str, filenames: Collection[str], *, one_model: bool = False) -> str | None:
    """A folder may hold unrelated models. Unless it is known to have just one, a projector's name must fit."""
    stem, stems = _stem(model), set(map(_stem, models_among(filenames)))
    projectors = [name for name in _ggufs(filenames) if _has(name, _PROJECTOR)]
    fitting = [name for name in projectors if _stem(name) == stem]
    if not fitting and (one_model or stems <= {stem}):
        fitting = [name for name in projectors if one_model or _stem(name) in stem or stem in _stem(name)]
    return min(fitting, key=lambda name: ([not _has(name, each) for each in _PROJECTOR_PRECISIONS], name), default=None)


def _ggufs(filenames: Iterable[str]) -> list[str]:
    """macOS leaves a hidden file beside each one that it copies."""
    return [
        name for name in filenames if name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")
    ]


def _has(filename: str, word: str) -> bool:
    return word in PurePosixPath(filename).name.lower()


def _stem(filename: str) -> str:
    """What is left of a name without its precision, and the words that any file may have."""
    return re.sub(rf"{_PROJECTOR}|model|[\W_]", "", _PRECISION.sub("", bare_name(filename).lower()))
