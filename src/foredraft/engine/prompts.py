"""From what a user typed to what the engine can take."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from foredraft.chat.controls import unmarked
from foredraft.chat.conversation import Conversation, Dialogue, text_of, tidied
from foredraft.chat.images import ImageSource
from foredraft.chat.options import NO_OPTIONS, ChatOptions
from foredraft.chat.quotations import quotable
from foredraft.chat.tools import Toolbox, with_parsed_calls
from foredraft.core.errors import CheckpointError, OptionError, PromptError, blaming
from foredraft.core.positions import TEXT_ONLY, ImageRows, Timeline
from foredraft.engine.core import Engine
from foredraft.engine.reply import NO_EXTRAS, Extras
from foredraft.ops.protocol import Floats, Ids
from foredraft.prompts import Prompt
from foredraft.vision.family import Layout
from foredraft.vision.tower import VisionTower

_SHORTEST_SUSPECT_TEXT = 1 << 20  # characters; less than this is tokenized in a moment

Proceed = Callable[[], None]
"""Called between slow steps. It raises if the work is no longer wanted."""


def _always() -> None:
    pass


class _See(Protocol):
    def __call__(self, salt: bytes = b"") -> Timeline:
        """Runs the vision tower, so call it only when the prompt is due. Two salts share no remembered image."""


def _nothing_to_see(salt: bytes = b"") -> Timeline:
    return TEXT_ONLY


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: list[int]
    see: _See = _nothing_to_see
    extras: Extras = NO_EXTRAS  # for `Engine.submit`, so that a reply's reasoning is told from its answer


def encode_prompts(engine: Engine, prompts: Iterable[Prompt], *, raw: bool = False) -> list[EncodedPrompt]:
    """All at once, so that a bad prompt is refused before any work is done."""
    encoded = []
    for prompt in prompts:
        with blaming(prompt.origin):
            encoded.append(encode_raw(engine, prompt.raw_text) if raw else _encode_record(engine, prompt))
    return encoded


def _encode_record(engine: Engine, prompt: Prompt) -> EncodedPrompt:
    toolbox = Toolbox(functions=[tool["function"] for tool in prompt.tools]) if prompt.tools else None
    options = ChatOptions(toolbox=toolbox, variables=prompt.template_variables)
    try:
        return encode_conversation(engine, prompt.messages, options)
    except OptionError as error:
        raise PromptError(str(error)) from None


def encode_conversation(
    engine: Engine, messages: Conversation, options: ChatOptions = NO_OPTIONS, proceed: Proceed = _always
) -> EncodedPrompt:
    if isinstance(messages, Sequence) and not isinstance(messages, str):
        messages = [tidied(message) for message in messages]
    dialogue = Dialogue.of(messages)
    if dialogue.images and engine.target.vision is None:
        raise PromptError(f"{engine.target.spec.name} {engine.target.spec.image_refusal}")
    # A template may drop an assistant's reasoning, however long.
    _refuse_hopeless(engine, sum(len(text_of(turn)) for turn in dialogue.turns if turn["role"] != "assistant"))
    dialogue = replace(dialogue, turns=[with_parsed_calls(turn) for turn in dialogue.turns])
    text = engine.tokenizer.render(dialogue, options)
    proceed()
    if dialogue.images and engine.target.vision:
        encoded = _encode_with_images(engine, engine.target.vision, dialogue.images, text, proceed)
    else:
        encoded = encode_text(engine, text, templated=True)
    thought = engine.tokenizer.template.format.thought
    if options.continue_final_message:
        thinking = thought.after_begun(text_of(dialogue.turns[-1]))
    else:
        thinking = thought.after_prompt(text)
    extras = Extras(thinking=thinking, thought=thought, shown_tokens=engine.tokenizer.marker_tokens)
    if options.toolbox and engine.drafters:
        quotations = quotable(dialogue.turns, escaped=engine.tokenizer.template.habits.tool_format.escapes_strings)
        extras = replace(extras, quotable=engine.tokenizer.encode(quotations, templated=True))
    return replace(encoded, extras=extras)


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
    _refuse_hopeless(engine, len(unmarked(text)))
    return engine.tokenizer.encode(text, templated=templated)


def _refuse_hopeless(engine: Engine, num_characters: int) -> None:
    """Before any time is spent on the text."""
    if num_characters >= _SHORTEST_SUSPECT_TEXT:
        engine.limits.check_prompt_length(-(-num_characters // engine.tokenizer.longest_token_length), exact=False)


def encode_text(engine: Engine, text: str, *, templated: bool) -> EncodedPrompt:
    tokens = tokenize(engine, text, templated=templated)
    engine.limits.check_prompt_length(len(tokens))
    return encode_raw(engine, tokens)


def _encode_with_images(
    engine: Engine, tower: VisionTower, images: Sequence[ImageSource], text: str, proceed: Proceed
) -> EncodedPrompt:
    limits = engine.limits
    name = engine.target.spec.name
    count = len(images)
    if count > limits.max_images:
        raise PromptError(f"there are {count} images, and the limit is {limits.max_images} (--max-images); send fewer")
    placeholder = engine.tokenizer.spelling(tower.image_token)
    first, *pieces = text.split(engine.tokenizer.spelling(tower.marker_token))
    if len(pieces) != count:
        raise PromptError(
            f"the chat template of {name} makes room for {len(pieces)} of the {count} images; put them in user messages"
        )
    length = len(encode_text(engine, text, templated=True).tokens)

    def max_rows(source: ImageSource) -> int | None:
        return None if source.detail == "high" else limits.image_max_tokens

    layouts = []
    for number, source in enumerate(images, 1):
        proceed()
        with blaming(source.label(number)):
            layouts.append(tower.lay_out(source.read(limits.max_image_pixels), placeholder, max_rows(source)))
            if layouts[-1].two_way:
                limits.check_two_way_image(layouts[-1].num_rows)
            length += layouts[-1].num_rows - 1
            limits.check_prompt_length(length, exact=False)
    text = first + "".join(layout.text + piece for layout, piece in zip(layouts, pieces, strict=True))
    tokens = encode_text(engine, text, templated=True).tokens
    indices = np.flatnonzero(np.array(tokens) == tower.image_token)
    if len(indices) != sum(layout.num_rows for layout in layouts):
        raise CheckpointError(f"the tokenizer of {name} does not keep {placeholder} whole; use the model's own")

    def see(salt: bytes = b"") -> Timeline:
        started = time.perf_counter()
        runs = []
        first_row = 0
        for number, (source, layout) in enumerate(zip(images, layouts, strict=True), 1):
            proceed()
            with blaming(source.label(number)):
                states = tower.see(source.read(limits.max_image_pixels), max_rows(source), salt, proceed)
                if len(states) != layout.num_rows:
                    raise PromptError("it changed while it was being read; send it again")
            runs += _runs(indices[first_row : first_row + len(states)], states, layout)
            first_row += len(states)
        return Timeline(runs, time.perf_counter() - started)

    return EncodedPrompt(tokens, see)


def _runs(indices: Ids, states: Floats, layout: Layout) -> list[ImageRows]:
    """Labels between an image's tiles break its placeholders into runs."""
    breaks = np.flatnonzero(np.diff(indices) > 1) + 1
    starts = indices[[0, *breaks]].tolist()
    parts = zip(starts, np.split(states, breaks), strict=True)
    return [ImageRows(start, part, layout.columns, layout.two_way) for start, part in parts]
