"""What a drafter's folder says of its making. People share that folder, so it shows no path and no text of theirs."""

import os
import shlex
from collections.abc import Mapping

from foredraft.core.config import DRAFTER_KEYWORDS, flag


def target_keys(model: str) -> dict[str, str]:
    """A hub id, which anyone can load, or else only the last name of the model's folder or file."""
    if _is_local(model):
        return {"target_folder": os.path.basename(os.path.abspath(model))}
    return {"target": model}


def public_command(options: Mapping[str, object]) -> str:
    """The command with these flags, by name. A placeholder stands for each value that is the user's own."""
    words = ["foredraft", "train"]
    for name, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                words.append(flag(name))
            elif each is not None and each is not False:
                words += [flag(name), _shown(name, str(each))]
    return shlex.join([*words, "--out", "DIR"])


def _shown(name: str, value: str) -> str:
    match name:
        case "prompts":
            return "FILE"
        case "chat_template_kwargs":
            return "JSON"
        case "model" if _is_local(value):
            return "MODEL"
        case "lora" if _is_local(value):
            return "ADAPTER"
        case "init" if value not in DRAFTER_KEYWORDS and (_is_local(value) or value.count("/") != 1):
            return "DRAFTER"
    return value


def _is_local(name: str) -> bool:
    """A folder of GGUF files may have a tag behind it."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])
