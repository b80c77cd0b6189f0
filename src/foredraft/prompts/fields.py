"""A record's fields, by their usual names and with their proper types, however a data set or a spreadsheet has them."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from foredraft.core.errors import PromptError

PROMPT_KEYS = ("messages", "conversations", "instruction", "prompt")
"""The first of these that a record has filled is its prompt."""

QUESTION_KEYS = ("question", "query", "problem", "input")
"""Without any of those, one of these is the prompt, if it is the only one."""

_WHOLE_NUMBERS = ("max_tokens", "min_tokens", "top_k", "seed", "n", "thinking_token_budget")
_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_SWITCHES = ("ignore_eos", "speculate", "parallel_tool_calls", "continue_final_message", "add_generation_prompt")
_FORMATS = ("response_format", "structured_outputs", "json_schema", "guided_choice", "guided_json")
_STRUCTURES = (*_FORMATS, "logit_bias", "stop_token_ids")
_TEXTS_OR_STRUCTURES = ("stop", "tool_choice")
_TEXTS = ("guided_regex", "guided_grammar", "grammar", "reasoning_effort", "verbosity")

OPTION_KEYS = (*_WHOLE_NUMBERS, *_NUMBERS, *_SWITCHES, *_STRUCTURES, *_TEXTS_OR_STRUCTURES, *_TEXTS, "reasoning")
"""The fields of a chat request that change its reply."""

_JSON_KEYS = (*_STRUCTURES, "messages", "conversations", "history", "tools", "chat_template_kwargs")
_OTHER_KEYS = ("id", "system", "context", "enable_thinking", "choices", "options")
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")
KNOWN_KEYS = frozenset((*PROMPT_KEYS, *QUESTION_KEYS, *OPTION_KEYS, *_JSON_KEYS, *_OTHER_KEYS, *_MEDIA_KEYS))

_SYNONYMS = {
    "conversation": "conversations",
    "prompts": "prompt",
    "prompt_text": "prompt",
    "user_prompt": "prompt",
    "questions": "question",
    "system_prompt": "system",
    "system_message": "system",
    "custom_id": "id",
    "functions": "tools",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
_WHOLE_NUMBER = re.compile(r"(-?\d{1,20})(?:\.0{1,2})?")  # 1.000 is a thousand in much of Europe
_WITH_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?0?\d")  # a spreadsheet rounds a larger one
_SHOWN_NAMES = 20
_SHOWN_CHARACTERS = 40


def key_of(name: str) -> str:
    """Such as `max_tokens` for "Max Tokens"."""
    key = _plain(name)
    return _SYNONYMS.get(key, key)


def named(names: Collection[str], wanted: str) -> list[str]:
    """Those that are spelled so, or else those that differ only in letter case, spaces and signs."""
    if exact := [name for name in names if name == wanted]:
        return exact
    return [name for name in names if _plain(name) == _plain(wanted) != ""]


def fields_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Those that mean something here. One with no value is None."""
    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name in sorted(record, key=lambda name: _plain(name) in _SYNONYMS):
        if (key := key_of(name)) not in KNOWN_KEYS or _is_data(key, record[name]):
            continue
        if key in PROMPT_KEYS and key not in record and any(record.get(each) for each in PROMPT_KEYS):
            continue  # such as the "conversation" that a "prompt" asks about
        if fields.get(key) is None:
            fields[key], names[key] = _typed(key, record[name]), name
        elif (key in OPTION_KEYS or _plain(name) == key) and _typed(key, record[name]) not in (None, fields[key]):
            raise PromptError(f'"{names[key]}" and "{name}" differ; keep one of them')
    return fields


def whole_number(value: object) -> object:
    """What is not one stays as it is."""
    if isinstance(value, str) and (match := _WHOLE_NUMBER.fullmatch(value.strip())):
        return int(match[1])
    if isinstance(value, str) and _WITH_EXPONENT.fullmatch(value.strip()):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def listed(names: Iterable[str]) -> str:
    """For a message, which stays short whatever a file holds."""
    shown = [_quoted(name) for name in names if name]
    return ", ".join(shown[:_SHOWN_NAMES]) + ", ..." * (len(shown) > _SHOWN_NAMES) or "none"


@lru_cache(maxsize=1024)  # every record of a file has the same few names
def _plain(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).lower()))


def _quoted(text: str) -> str:
    return f'"{text[:_SHOWN_CHARACTERS]}{"..." * (len(text) > _SHOWN_CHARACTERS)}"'


def _is_data(key: str, value: object) -> bool:
    """Data sets use some options' names for other things: a text that a record grew from, a thought, a rating."""
    match key:
        case "seed":
            return isinstance(value, str) and re.search(r"[^\W\deE]", value) is not None
        case "reasoning":
            return not (isinstance(value, dict) and value.keys() & {"effort", "enabled", "max_tokens"})
        case "grammar":
            return not (isinstance(value, str) and re.search(r"::=|start\s*:", value))
        case "verbosity":
            return value not in ("low", "medium", "high")
    return False


def _typed(key: str, value: object) -> object:
    """A table's cells are all text, and so are some values in JSON, such as ShareGPT's tools."""
    if isinstance(value, float) and math.isnan(value):  # pandas writes it for a missing value
        return None
    if not isinstance(value, str):
        return whole_number(value) if key in (*_WHOLE_NUMBERS, "id") else value
    if key in (*_TEXTS, *_TEXTS_OR_STRUCTURES) and not value.startswith(('["', '{"', "[]")):
        return value or None
    if key in (*_TEXTS_OR_STRUCTURES, *_JSON_KEYS):
        return _parsed(key, value) if value.strip() else None
    if key in (*_WHOLE_NUMBERS, *_NUMBERS):
        return _number(key, value) if value.strip() else None
    if key in (*_SWITCHES, "enable_thinking"):
        return {"true": True, "false": False, "": None}.get(value.strip().lower(), value)
    return value


def _parsed(key: str, text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise PromptError(f'"{key}" must be JSON, not {_quoted(text)}') from None


def _number(key: str, text: str) -> object:
    if key in _NUMBERS:
        try:
            return float(text)
        except ValueError:
            raise PromptError(f'"{key}" must be a number such as 0.5, not {_quoted(text)}') from None
    if isinstance(number := whole_number(text), int):
        return number
    raise PromptError(f'"{key}" must be a whole number such as 1200, not {_quoted(text)}')
