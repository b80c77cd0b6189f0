"""Counts the values in JSON without building them: parsed, two bytes can become a hundred, and an error a thousand."""

import json
import re
from contextlib import suppress

from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig

_MARK = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|\[|\]|\{|\}', re.DOTALL)  # a string or a bracket
_STRIDE = 1 << 14
_MARKS_PER_VALUE = 3  # its key and two brackets
_QUOTE = ord('"')
_OPENING = b"[{"
_LONGEST_FIELD_BYTES = 256
_TOKEN_FIELDS = ("prompt", "tokens", "context")


class Census:
    """Of one request. A value is an item of a list or of an object, and an empty one of those counts as having one."""

    def __init__(self, config: ServerConfig, max_model_len: int) -> None:
        self.num_values = 0
        self.num_token_ids = 0
        self._num_marks = 0
        self._config = config
        self._max_model_len = max_model_len

    def count(self, text: bytes | bytearray, field: str | None = None) -> None:
        """`field` names the string that holds this text, if it is not the body itself.

        Python sees only strings and brackets, each of which spends some of the limit. Runs of numbers pass in C.
        """
        is_body, depth, position, key = field is None, 0, 0, slice(0)
        field_start = self.num_values
        while mark := _next_mark(text, position):
            self._num_marks += 1
            start, end = mark.span()
            self._add_run(text.count(b",", position, start), field if is_body and depth > 1 else None)
            position = end
            if is_body and field == "stop" and self.num_values - field_start > self._config.max_stops:
                raise ApiError(f"it has more than {self._config.max_stops} items (--max-stops)", field)
            if text[start] == _QUOTE:
                key = slice(start, min(end, start + _LONGEST_FIELD_BYTES))
            elif text[start] in _OPENING:
                if is_body and depth == 1:
                    field, field_start = _decoded(text[key]), self.num_values
                depth += 1
                self.num_values += 1
            else:
                depth -= 1
            self._check_values(field)
            if is_body and depth <= 1:
                field = None
        self._add_run(text.count(b",", position), field if is_body else None)
        self._check_values(field)

    def _add_run(self, num_commas: int, field: str | None) -> None:
        """A lone comma stands between strings or lists, and only several in a row can part token ids."""
        if num_commas <= 1 or field not in _TOKEN_FIELDS:
            self.num_values += num_commas
            return
        # A prompt that is merely somewhat too long is left to the engine, which knows all that it must fit.
        if field == "prompt" and num_commas >= max(self._max_model_len, self._config.max_json_values):
            message = f"it has {num_commas + 1} tokens, and the context holds {self._max_model_len} (--max-model-len)"
            raise ApiError(message, field, code="context_length_exceeded")
        self.num_token_ids += num_commas + 1
        if self.num_token_ids > self._config.max_token_ids:
            raise ApiError(f"it has more than {self._config.max_token_ids} token ids (--max-token-ids)", field)

    def _check_values(self, field: str | None) -> None:
        """Marks count too, or text that is no JSON could have millions of them and never a comma."""
        if max(self.num_values, self._num_marks // _MARKS_PER_VALUE) > self._config.max_json_values:
            raise ApiError(f"the body has more than {self._config.max_json_values} values (--max-json-values)", field)


def _next_mark(text: bytes | bytearray, position: int) -> re.Match[bytes] | None:
    """One search through megabytes of numbers would be slow, and hold the interpreter that all requests share."""
    while position < len(text) and not any(text.find(sign, position, position + _STRIDE) >= 0 for sign in b'"[]{}'):
        position += _STRIDE
    return _MARK.search(text, position)


def _decoded(key: bytes | bytearray) -> str | None:
    with suppress(ValueError):
        return str(json.loads(key))
    return None
