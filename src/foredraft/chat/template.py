"""A model's chat template, with its variables and its switch for thinking."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

from foredraft.chat.controls import Controls, unmarked
from foredraft.chat.conversation import Dialogue, text_of
from foredraft.chat.fitting import fitted
from foredraft.chat.habits import Habits
from foredraft.chat.options import SWITCHES, ChatOptions
from foredraft.chat.thinking import Thinking
from foredraft.chat.tools import Message
from foredraft.core.errors import OptionError, PromptError

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ChatTemplate:
    def __init__(
        self, name: str, tokenizer: Any, end_tokens: Collection[int], defaults: ChatOptions, *, vision: bool
    ) -> None:
        """`tokenizer` is transformers'. `defaults` count for conversations that name none of their own."""
        self.source = str(tokenizer.chat_template or "")  # of all of them, for a model that has several
        self.habits = Habits(self.source, self._apply, vision=vision)
        self.format = self.habits.format
        ends = self.format.end_markers
        added = tokenizer.get_added_vocab() if ends else {}
        self.end_tokens = frozenset([*end_tokens, *(added[marker] for marker in ends if marker in added)])
        self._name = name
        self._tokenizer = tokenizer
        self.defaults = defaults
        self.check_variables(defaults.variables)
        self.check_reasoning(defaults)

    @cached_property
    def controls(self) -> Controls:
        if not self._tokenizer.is_fast:
            raise PromptError(f"a conversation needs a tokenizer.json, and {self._name} has none; add it, or use --raw")
        return Controls(self._tokenizer.backend_tokenizer, self.source, self.format, self.end_tokens)

    def check_variables(self, names: Collection[str]) -> None:
        """Some names would be taken for transformers' own options, one of which replaces the template."""
        apply: Callable[..., object] = self._tokenizer.apply_chat_template
        reserved = {*inspect.signature(apply).parameters, "messages", "conversations", "self"}
        if taken := sorted(reserved.intersection(names) - {"documents"}):
            raise OptionError(f"{taken[0]} cannot be set for the chat template; leave it out")

    @property
    def can_think(self) -> bool:
        return self._has_levels or bool(self.habits.switches) or self.habits.always_thinks

    def check_reasoning(self, options: ChatOptions) -> None:
        if self._has_levels:
            return
        if options.reasoning_effort not in (None, *_EFFORTS):
            raise OptionError(f"it must be one of {', '.join(_EFFORTS)}")
        if options.insists_on_thinking and not self.can_think:
            raise OptionError(f"the chat template of {self._name} has no switch that turns thinking on; leave it out")

    def render(self, dialogue: Dialogue, options: ChatOptions) -> str:
        """The prompt, with marks in the text that only looks like a control token."""
        self.check_variables(options.variables)
        self.check_reasoning(options)
        if options.continue_final_message and self._would_drop_thought(dialogue):
            return self._with_begun_thought(dialogue, options)
        thinks = self.defaults.thinks if options.thinks is None else options.thinks
        variables = self._variables(options, thinks)
        if toolbox := options.toolbox:
            toolbox = replace(toolbox, functions=self.controls.escaped(toolbox.functions))
            if self.habits.lists_tools:
                declared = map(self.format.declared, toolbox.functions)
                variables["tools"] = [{"type": "function", "function": function} for function in declared]
        turns = [self.controls.escaped_turn(turn) for turn in self.format.history(dialogue.turns)]
        dialogue = replace(dialogue, turns=list(fitted(turns, self.habits, toolbox)))
        text = self._apply(
            dialogue.as_parts() if self.habits.needs_parts else dialogue.as_strings(),
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            **variables,
        )
        text = self.format.mended(text)
        return self._without_thinking(text, options) if thinks is False and options.add_generation_prompt else text

    def _would_drop_thought(self, dialogue: Dialogue) -> bool:
        *earlier, last = dialogue.turns
        if not self.format.drops_begun_thought or not earlier or last["role"] != "assistant":
            return False
        return text_of(last).startswith(self.format.thought.opening)

    def _with_begun_thought(self, dialogue: Dialogue, options: ChatOptions) -> str:
        """The last message is put behind the prompt for a new turn, as if the model had written it."""
        thought = self.format.thought
        options = replace(options, add_generation_prompt=True, continue_final_message=False)
        prompt = self.render(replace(dialogue, turns=dialogue.turns[:-1]), options)
        markers = filter(None, (thought.opening, thought.closing, thought.answer_header))
        pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text_of(dialogue.turns[-1]))
        pieces[::2] = self.controls.escaped(pieces[::2], self.format.kept_markers)
        return thought.unbegun(prompt.removesuffix(thought.answer_header)) + "".join(pieces)

    @property
    def _has_levels(self) -> bool:
        return "reasoning_effort" in self.source

    def _variables(self, options: ChatOptions, thinks: bool | None) -> dict[str, Any]:
        variables = {**self.defaults.variables, **options.variables}
        if "documents" in variables:
            variables["documents"] = self.controls.escaped(variables["documents"])
        if thinks is None:
            return variables
        variables |= dict.fromkeys([SWITCHES[0], *self.habits.switches], thinks)
        if self._has_levels:
            if thinks and options.reasoning_effort:
                variables["reasoning_effort"] = self._nearest_level(options.reasoning_effort)
            elif not self.habits.switches and not (thinks and "reasoning_effort" in variables):
                variables["reasoning_effort"] = self._nearest_level("medium" if thinks else "none")
        return variables

    def _nearest_level(self, wanted: str) -> str:
        """Templates have different levels, and refuse the others. Of two that are as near, the higher is taken."""
        if wanted not in _EFFORTS:
            return wanted
        levels = _EFFORTS if wanted == "none" else _EFFORTS[:0:-1]
        by_distance = sorted(levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(wanted)))
        return next(filter(self.habits.takes_effort, by_distance), wanted)

    def _without_thinking(self, text: str, options: ChatOptions) -> str:
        """A model that thinks and has no switch is handed a finished, empty thought."""
        thought = self.format.thought
        if thought.after_prompt(text) is not Thinking.OPEN and not self.habits.always_thinks:
            return text
        return thought.skipped(text) + ("" if options.toolbox else thought.answer_header)  # a call has its own header

    def _apply(self, turns: list[Message], **options: Any) -> str:
        options = {"add_generation_prompt": True, **self.defaults.variables, **options}
        try:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            reason = unmarked(str(error))
            raise PromptError(f"the chat template of {self._name} refused the conversation: {reason}") from error
