"""The files in a conversation, as a tool call that quotes them must spell them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.chat.conversation import text_of

_MOST_CHARACTERS = 1 << 16
_LINE_NUMBER = re.compile(r"^ {0,8}L?\d{1,7}(\t|→| ?\| ?|: ?)", re.MULTILINE)  # as agents' tools show a file


def quotable(turns: Sequence[Mapping[str, Any]], *, escaped: bool) -> str:
    """The newest texts that a call would write otherwise than the prompt has them. `escaped` is as in JSON."""
    texts: list[str] = []
    room = _MOST_CHARACTERS
    for turn in reversed(turns):
        if turn["role"] in ("user", "tool") and room > 0:
            shown = text_of(turn)[-room:]
            bare = _LINE_NUMBER.sub("", shown)
            written = json.dumps(bare, ensure_ascii=False)[1:-1] if escaped else bare
            if written != shown:
                texts.append(written)
                room -= len(shown)
    return "\n".join(reversed(texts))
