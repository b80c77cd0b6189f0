"""Differences in a saved text that nobody sees, but for which a tokenizer finds other words."""

import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foredraft.prompts.prompt import Prompt


def as_it_looks(prompt: Prompt) -> Prompt:
    return replace(prompt, messages=[_message(message) for message in prompt.messages])


def _message(message: Mapping[str, Any]) -> Mapping[str, Any]:
    match message.get("content"):
        case str(text):
            return {**message, "content": text_as_it_looks(text)}
        case list(parts):
            return {**message, "content": [_part(part) for part in parts]}
    return message


def _part(part: object) -> object:
    match part:
        case {"text": str(text), **others}:
            return others | {"text": text_as_it_looks(text)}
    return part


def text_as_it_looks(text: str) -> str:
    """Paragraphs may have been pasted from different places."""
    return "\n\n".join(map(_paragraph, text.split("\n\n")))


def _paragraph(text: str) -> str:
    """macOS may save every accent apart from its letter, and a web page may give nothing but no-break spaces.

    One that has both forms means them. Composing any other would also replace characters, such as the kanji of names.
    """
    if unicodedata.is_normalized("NFD", text):
        text = unicodedata.normalize("NFC", text)
    return text if " " in text else text.replace("\N{NO-BREAK SPACE}", " ")
