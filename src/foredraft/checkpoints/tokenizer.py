"""A model's tokenizer, chat template and end tokens."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from transformers import TokenizersBackend

from foredraft.chat.controls import is_marked, unmarked
from foredraft.chat.conversation import Dialogue
from foredraft.chat.formats.fallback import markers_beside
from foredraft.chat.options import NO_OPTIONS, ChatOptions
from foredraft.chat.template import ChatTemplate
from foredraft.checkpoints.added_tokens import misread_tokens, respelled
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.generation_config import end_tokens, sampling_defaults
from foredraft.checkpoints.gguf import vocabulary_settings
from foredraft.checkpoints.lora.tokenizer import adapted_tokenizer
from foredraft.checkpoints.tokenizer_files import load_tokenizer
from foredraft.core.errors import CheckpointError, PromptError


class Tokenizer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        vision: bool = False,
        reasoning: str = "auto",
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`reasoning` and `variables` go to the chat template, for conversations that name none of their own."""
        self._checkpoint = checkpoint
        self._name = checkpoint.name
        self._tokenizer = load_tokenizer(checkpoint)
        if vision and not checkpoint.find("chat_template.jinja"):  # the tokenizer's own may be the text model's
            template = (checkpoint.read_json("chat_template.json") or {}).get("chat_template")
            self._tokenizer.chat_template = template or self._tokenizer.chat_template
        if checkpoint.adapter_folder:
            self._tokenizer = adapted_tokenizer(checkpoint.adapter_folder, self._tokenizer)
        if checkpoint.gguf:
            declared_ends = vocabulary_settings.end_tokens(checkpoint.gguf, self.special_tokens)
            if checkpoint.adapter_folder:
                declared_ends |= end_tokens(checkpoint, self._tokenizer.eos_token_id)
        else:
            declared_ends = end_tokens(checkpoint, self._tokenizer.eos_token_id)
        self.sampling_defaults = sampling_defaults(checkpoint)
        defaults = ChatOptions.of(reasoning, variables)
        vision = vision or checkpoint.gguf is not None  # without its mmproj, a model still has the template for images
        self.template = ChatTemplate(self._name, self._tokenizer, declared_ends, defaults, vision=vision)
        self.end_tokens = self.template.end_tokens

    @cached_property
    def longest_token_length(self) -> int:
        """In characters; no token covers more of a text than this."""
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """By their spelling. They never show in a reply's text."""
        return {token.content: id for id, token in self._tokenizer.added_tokens_decoder.items() if token.special}

    @property
    def added_tokens(self) -> dict[str, int]:
        """By their spelling, special or not."""
        return dict(self._tokenizer.get_added_vocab())

    @property
    def spellings(self) -> dict[int, str]:
        return {id: spelling for spelling, id in self._tokenizer.get_vocab().items()}

    def spelling(self, token: int) -> str:
        if not (spelling := self._tokenizer.convert_ids_to_tokens(token)):
            raise CheckpointError(f"the tokenizer of {self._name} lacks the token {token}; use the model's own")
        return str(spelling)

    @cached_property
    def marker_tokens(self) -> frozenset[int]:
        """The special tokens that set reasoning and calls apart, which the reply to a conversation must show."""
        markers = markers_beside(self.template.format.markers)
        return frozenset(id for text, id in self.special_tokens.items() if text in markers)

    def encode(self, text: str, *, templated: bool = False) -> list[int]:
        """A chat template writes its own start token; other text gets the tokenizer's."""
        try:
            unmarked(text).encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid Unicode at character {error.start}; use UTF-8") from error
        if is_marked(text):
            return self.template.controls.encode(text)
        return list(self._tokenizer.encode(text, add_special_tokens=not templated, verbose=False))

    def decode(self, tokens: Sequence[int], shown: Collection[int] = ()) -> str:
        """Without special tokens, but for those `shown`."""
        if not (shown or self._misread):
            return self._decode(tokens, skip_special_tokens=True)
        tokens = [token for token in tokens if token in shown or token not in self._special_ids]
        return "".join(
            "".join(self._misread[token] for token in run) if misread else self._decode(list(run))
            for misread, run in itertools.groupby(tokens, self._misread.__contains__)
        )

    def _decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        if self._tokenizer.is_fast:  # transformers' wrapper would only add time to every step
            return str(self._tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens))
        return str(self._tokenizer.decode(tokens, skip_special_tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.special_tokens.values())

    @cached_property
    def _misread(self) -> dict[int, str]:
        return misread_tokens(self._tokenizer.backend_tokenizer) if self._tokenizer.is_fast else {}

    def for_grammars(self, vocab_size: int) -> LLTokenizer:
        """`vocab_size` is the model's, which may be padded beyond the tokenizer's."""
        import llguidance.hf

        tokenizer = self._tokenizer
        ends = sorted(self.end_tokens) or None
        if self._misread:
            tokenizer = TokenizersBackend(tokenizer_object=respelled(tokenizer.backend_tokenizer, self._misread))
        return llguidance.hf.from_tokenizer(tokenizer, max(vocab_size, len(self._tokenizer)), ends)

    def render(self, dialogue: Dialogue, options: ChatOptions = NO_OPTIONS) -> str:
        """The conversation in the model's chat template, for `encode`. By default it asks for the next turn."""
        source = self._checkpoint.gguf.source if self._checkpoint.gguf else None
        if not self.template.source:
            advice = "continue text instead, with --raw on generate, bench or train, or with LLM.generate"
            raise self._checkpoint.lacking("chat_template.jinja", f"{self._name} has no chat template; {advice}")
        if source and source.system and dialogue.turns[0]["role"] not in ("system", "developer"):
            dialogue = replace(dialogue, turns=[{"role": "system", "content": source.system}, *dialogue.turns])
        return self.template.render(dialogue, options)
