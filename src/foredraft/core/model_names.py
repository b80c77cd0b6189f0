"""What the name of a model's file says, for those who must not import PyTorch."""

import os
import re

PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>(\.[^./]*)?)", re.DOTALL)


def bare_name(path: str) -> str:
    """Of a GGUF file: without its folder, its extension, and the number of a part."""
    name = re.sub(r"\.gguf$", "", os.path.basename(path), flags=re.IGNORECASE)
    return part["stem"] if (part := PART_NAME.fullmatch(name)) else name


def served_name(model: str | os.PathLike[str]) -> str:
    """What clients call a model: the name that it was given by, or a file's own."""
    name = os.fspath(model)
    return bare_name(name) or name if os.path.isfile(os.path.expanduser(name)) else name
