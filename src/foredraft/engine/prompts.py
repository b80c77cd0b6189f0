"""From what a user typed to what the engine can take."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from foredraft.conversation import Conversation, Dialogue, tidied
from foredraft.engine.core import Engine
from foredraft.errors import CheckpointError, PromptError, blaming
from foredraft.models.vision.tower import VisionTower
from foredraft.ops.protocol import Floats, Ids
from foredraft.prompt_files import Prompt
from foredraft.timeline import TEXT_ONLY, ImageRows, Timeline
from foredraft.tools import for_template, with_parsed_calls

_SHORTEST_SUSPECT_TEXT = 1 << 20  # characters; less than this is tokenized in a moment


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: list[int]
    see: Callable[[], Timeline] = lambda: TEXT_ONLY  # runs the vision tower, so call it only when the prompt is due


def encode_prompts(engine: Engine, prompts: Iterable[Prompt], *, raw: bool = False) -> list[EncodedPrompt]:
    """All at once, so that a bad prompt is refused before any work is done."""
    encoded = []
    for prompt in prompts:
        with blaming(prompt.origin):
            encoded.append(encode_raw(engine, prompt.raw_text) if raw else encode_as_served(engine, prompt.messages))
    return encoded


def encode_as_served(engine: Engine, messages: Conversation) -> EncodedPrompt:
    """With tool calls and results in a shape of which the template loses nothing."""
    if isinstance(messages, Sequence) and not isinstance(messages, str):
        messages = [tidied(message) for message in messages]
    Dialogue.of(messages)  # so that an error counts the messages as they were given
    turns = [with_parsed_calls(message) for message in messages]
    return encode_conversation(engine, for_template(turns, engine.tokenizer.template_source))


def encode_conversation(engine: Engine, messages: Conversation, **template_options: Any) -> EncodedPrompt:
    dialogue = Dialogue.of(messages)
    if dialogue.images and engine.target.vision is None:
        raise PromptError(f"{engine.target.spec.name} reads only text; leave the image out, or use a vision model")
    text = engine.tokenizer.render(dialogue, **template_options)
    if dialogue.images and engine.target.vision:
        return _encode_with_images(engine, engine.target.vision, dialogue, text)
    return encode_text(engine, text, templated=True)


def encode_raw(engine: Engine, prompt: str | Iterable[int]) -> EncodedPrompt:
    if isinstance(prompt, str):
        return encode_text(engine, prompt, templated=False)
    try:
        if isinstance(prompt, bytes | Mapping | Set):
            raise TypeError
        tokens = [operator.index(token) for token in prompt]
    except TypeError:
        raise PromptError("a prompt must be a string or a list of token ids; use chat() for messages") from None
    engine.check_token_ids(tokens)
    engine.limits.check_prompt_length(len(tokens))
    return EncodedPrompt(tokens)


def tokenize(engine: Engine, text: str, *, templated: bool) -> list[int]:
    """Refuses a hopeless size before any time is spent on it."""
    if len(text) >= _SHORTEST_SUSPECT_TEXT:
        engine.limits.check_prompt_length(-(-len(text) // engine.tokenizer.longest_token_length), exact=False)
    return engine.tokenizer.encode(text, templated=templated)


def encode_text(engine: Engine, text: str, *, templated: bool) -> EncodedPrompt:
    return encode_raw(engine, tokenize(engine, text, templated=templated))


def _encode_with_images(engine: Engine, tower: VisionTower, dialogue: Dialogue, text: str) -> EncodedPrompt:
    limits, name, count = engine.limits, engine.target.spec.name, len(dialogue.images)
    if count > limits.max_images:
        raise PromptError(f"there are {count} images, and the limit is {limits.max_images} (--max-images); send fewer")
    placeholder = engine.tokenizer.spelling(tower.image_token)
    if dialogue.mentions(placeholder):
        raise PromptError(f"the text holds {placeholder}, which marks an image's place for {name}; leave it out")
    first, *pieces = text.split(placeholder)
    if len(pieces) != count:
        raise PromptError(
            f"the chat template of {name} makes room for {len(pieces)} of the {count} images; put them in user messages"
        )
    length = len(encode_text(engine, text, templated=True).tokens)

    layouts = []
    for number, source in enumerate(dialogue.images, 1):
        with blaming(source.label(number)):
            layouts.append(tower.lay_out(source.read(limits.max_image_pixels), placeholder))
            length += layouts[-1].num_rows - 1
            limits.check_prompt_length(length, exact=False)
    text = first + "".join(layout.text + piece for layout, piece in zip(layouts, pieces, strict=True))
    tokens = encode_text(engine, text, templated=True).tokens
    indices = np.flatnonzero(np.array(tokens) == tower.image_token)
    if len(indices) != sum(layout.num_rows for layout in layouts):
        raise CheckpointError(f"the tokenizer of {name} does not keep {placeholder} whole; use the model's own")

    def see() -> Timeline:
        started, runs, first_row = time.perf_counter(), [], 0
        for number, (source, layout) in enumerate(zip(dialogue.images, layouts, strict=True), 1):
            with blaming(source.label(number)):
                states = tower.see(source.read(limits.max_image_pixels))
                if len(states) != layout.num_rows:
                    raise PromptError("it changed while it was being read; send it again")
            runs += _runs(indices[first_row : first_row + len(states)], states, layout.columns)
            first_row += len(states)
        return Timeline(runs, time.perf_counter() - started)

    return EncodedPrompt(tokens, see)


def _runs(indices: Ids, states: Floats, columns: int | None) -> list[ImageRows]:
    """Labels between an image's tiles break its placeholders into runs."""
    breaks = np.flatnonzero(np.diff(indices) > 1) + 1
    starts = indices[[0, *breaks]].tolist()
    return [ImageRows(start, part, columns) for start, part in zip(starts, np.split(states, breaks), strict=True)]
