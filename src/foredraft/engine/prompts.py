"""From what a user typed to what the engine can take."""

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from foredraft.conversation import Conversation, Dialogue
from foredraft.engine.core import Engine
from foredraft.errors import CheckpointError, PromptError, blaming
from foredraft.models.vision.tower import Seen, VisionTower
from foredraft.prompt_files import Prompt
from foredraft.timeline import TEXT_ONLY, ImageRows, Timeline

_SHORTEST_SUSPECT_TEXT = 1 << 20  # characters; less than this is tokenized in a moment


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: list[int]
    timeline: Timeline = TEXT_ONLY


def encode_prompts(engine: Engine, prompts: Iterable[Prompt], *, raw: bool = False) -> list[EncodedPrompt]:
    """All at once, so that a bad prompt is refused before any work is done."""
    encoded = []
    for prompt in prompts:
        with blaming(prompt.origin):
            encoded.append(encode_raw(engine, prompt.raw_text) if raw else encode_conversation(engine, prompt.messages))
    return encoded


def encode_conversation(engine: Engine, messages: Conversation) -> EncodedPrompt:
    dialogue = Dialogue.of(messages)
    if not dialogue.images:
        return _encode_text(engine, engine.tokenizer.render(dialogue), templated=True)
    if engine.target.vision is None:
        raise PromptError(f"{engine.target.spec.name} reads only text; leave the image out, or use a vision model")
    return _encode_with_images(engine, engine.target.vision, dialogue)


def encode_raw(engine: Engine, prompt: str | Iterable[int]) -> EncodedPrompt:
    if isinstance(prompt, str):
        return _encode_text(engine, prompt, templated=False)
    try:
        if isinstance(prompt, bytes | Mapping | Set):
            raise TypeError
        tokens = [operator.index(token) for token in prompt]
    except TypeError:
        raise PromptError("a prompt must be a string or a list of token ids; use chat() for messages") from None
    vocab_size = engine.target.spec.vocab_size
    if outside := [token for token in tokens if not 0 <= token < vocab_size]:
        raise PromptError(f"the token id {outside[0]} is outside the model's vocabulary, 0 to {vocab_size - 1}")
    engine.limits.check_prompt_length(len(tokens))
    return EncodedPrompt(tokens)


def _encode_text(engine: Engine, text: str, *, templated: bool) -> EncodedPrompt:
    if len(text) >= _SHORTEST_SUSPECT_TEXT:
        engine.limits.check_prompt_length(-(-len(text) // engine.tokenizer.longest_token_length), exact=False)
    return encode_raw(engine, engine.tokenizer.encode(text, templated=templated))


def _encode_with_images(engine: Engine, tower: VisionTower, dialogue: Dialogue) -> EncodedPrompt:
    limits, name, count = engine.limits, engine.target.spec.name, len(dialogue.images)
    if count > limits.max_images:
        raise PromptError(f"there are {count} images, and the limit is {limits.max_images} (--max-images); send fewer")
    placeholder = engine.tokenizer.spelling(tower.image_token)
    if dialogue.mentions(placeholder):
        raise PromptError(f"the text holds {placeholder}, which marks an image's place for {name}; leave it out")
    text = engine.tokenizer.render(dialogue)
    first, *pieces = text.split(placeholder)
    if len(pieces) != count:
        raise PromptError(
            f"the chat template of {name} makes room for {len(pieces)} of the {count} images; put them in user messages"
        )
    length = len(_encode_text(engine, text, templated=True).tokens)

    def check_rows(num_rows: int) -> None:
        limits.check_prompt_length(length + num_rows - 1, exact=False)

    seen = []
    for number, source in enumerate(dialogue.images, 1):
        with blaming(source.label(number)):
            seen.append(tower.see(source.read(limits.max_image_pixels), placeholder, check_rows))
        length += seen[-1].layout.num_rows - 1
    text = first + "".join(image.layout.text + piece for image, piece in zip(seen, pieces, strict=True))
    tokens = _encode_text(engine, text, templated=True).tokens
    indices = np.flatnonzero(np.array(tokens) == tower.image_token)
    if len(indices) != sum(image.layout.num_rows for image in seen):
        raise CheckpointError(f"the tokenizer of {name} does not keep {placeholder} whole; use the model's own")
    return EncodedPrompt(tokens, _timeline(indices.tolist(), seen))


def _timeline(indices: Sequence[int], seen: Sequence[Seen]) -> Timeline:
    """Deals the placeholders' indices out to the images. Labels between an image's tiles break it into runs."""
    runs, first = [], 0
    for image in seen:
        own = indices[first : first + len(image.states)]
        starts = [row for row in range(len(own)) if row == 0 or own[row] != own[row - 1] + 1]
        for start, states in zip(starts, np.split(image.states, starts[1:]), strict=True):
            runs.append(ImageRows(own[start], states, image.layout.columns))
        first += len(own)
    return Timeline(runs)
