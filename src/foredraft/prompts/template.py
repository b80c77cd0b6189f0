"""A prompt with places for a record's columns."""

import json
import re
from collections.abc import Mapping

from foredraft.core.errors import EmptyPromptError, OptionError, PromptError
from foredraft.prompts.fields import listed, named
from foredraft.prompts.unseen import text_as_it_looks

_NAME = r"""[^{}"'\s][^{}"\n]*"""  # so that an example in JSON needs no escapes
_PLACE = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|\{{ *(?P<name>{_NAME})\}}")


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.names = list(dict.fromkeys(place["name"].strip() for place in _PLACE.finditer(text) if place["name"]))
        if not self.names:
            raise OptionError('--template names no column; put one in single braces, as in "Classify: {text}"')

    def filled(self, columns: Mapping[str, object], *, raw: bool) -> str:
        values = {name: _value(columns, name) for name in self.names}
        if not raw:  # one by one, since the template's own spaces and accents would hide how they were saved
            values = {name: text_as_it_looks(value) for name, value in values.items()}
        if not any(value.strip() for value in values.values()):
            raise EmptyPromptError(f"there is nothing in {listed(self.names)}; fill that in, or remove the record")
        return _PLACE.sub(lambda place: place["literal"] or values[place["name"].strip()], self.text)


def cell_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _value(columns: Mapping[str, object], name: str) -> str:
    if len(found := named(columns, name)) != 1:
        raise PromptError(f"--template needs one {listed([name])}, and this record has {listed(columns)}")
    return cell_text(columns[found[0]])
