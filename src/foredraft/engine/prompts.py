"""From what a user typed to token ids that the engine can take."""

import operator
from collections.abc import Iterable, Mapping, Set

from foredraft.engine.core import Engine
from foredraft.errors import PromptError
from foredraft.prompt_files import Prompt, blaming
from foredraft.request import Conversation

_SHORTEST_SUSPECT_TEXT = 1 << 20  # characters; less than this is tokenized in a moment


def encode_prompts(engine: Engine, prompts: Iterable[Prompt], *, raw: bool = False) -> list[list[int]]:
    """All at once, so that a bad prompt is refused before any work is done."""
    encoded = []
    for prompt in prompts:
        with blaming(prompt.origin):
            encoded.append(encode_raw(engine, prompt.raw_text) if raw else encode_conversation(engine, prompt.messages))
    return encoded


def encode_conversation(engine: Engine, messages: Conversation) -> list[int]:
    return _encode_text(engine, engine.tokenizer.render(messages), templated=True)


def encode_raw(engine: Engine, prompt: str | Iterable[int]) -> list[int]:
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
    return tokens


def _encode_text(engine: Engine, text: str, *, templated: bool) -> list[int]:
    if len(text) >= _SHORTEST_SUSPECT_TEXT:
        engine.limits.check_prompt_length(-(-len(text) // engine.tokenizer.longest_token_length), exact=False)
    return encode_raw(engine, engine.tokenizer.encode(text, templated=templated))
