"""From a prompt to what the engine is asked: the record's own options, and the recipe's for the rest."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from foredraft.adapt.descent.recipe import Recipe
from foredraft.chat.options import SWITCHES
from foredraft.core.errors import PromptError
from foredraft.core.request import SamplingParams
from foredraft.engine.core import Engine
from foredraft.engine.prompts import EncodedPrompt, encode_prompts
from foredraft.prompts import Prompt
from foredraft.server.records import RecordPreparer
from foredraft.tasks.preparation import Submission

_log = logging.getLogger(__name__)

_MAX_WARNINGS = 10
# Not the model's own defaults: the labels are the target's whole distribution, and drafts are scored on its best token.
_UNCUT = SamplingParams(max_tokens=None, temperature=0, top_k=0, top_p=1, min_p=0, repetition_penalty=1)


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    _submissions: Callable[[], list[Submission]]
    _recipe: Recipe

    def submission(self, *, seed: int, is_repeat: bool, is_held_out: bool) -> Submission:
        """One reply, whatever the record's `n`: a prompt is asked again when its turn comes."""
        tokens, params, timeline, extras = self._submissions()[0]
        if is_held_out:  # accept lengths are computed for greedy replies
            params = replace(params, temperature=0)
        elif is_repeat and self.prompt.options.get("temperature") is None:
            params = replace(params, temperature=self._recipe.repeat_temperature)
        most = min(params.max_tokens or self._recipe.max_reply_tokens, self._recipe.max_reply_tokens)
        params = replace(params, max_tokens=most, min_tokens=min(params.min_tokens, most))
        if params.seed is None:
            params = replace(params, seed=seed)
        return tokens, params, timeline, extras


class Questions:
    """Large data sets have a few prompts that cannot be asked, and those are left out."""

    def __init__(self, engine: Engine, recipe: Recipe, *, raw: bool) -> None:
        self._engine, self._recipe, self._raw = engine, recipe, raw
        template = engine.tokenizer.template
        is_chosen = template.defaults.reasoning != "auto" or _settle_thinking(template.defaults.variables)
        self._may_skip_thought = not raw and template.can_think and not is_chosen
        self._preparer = RecordPreparer(engine, _UNCUT, raw=raw)
        self._left_out: set[int] = set()  # the ids of prompts

    def require_one(self, prompts: Iterable[Prompt]) -> None:
        """Raises the first prompt's error if none is usable."""
        first_error = None
        for prompt in prompts:
            try:
                self._preparer.prepare(prompt)
                return
            except PromptError as error:
                first_error = first_error or error
        raise PromptError(str(first_error))

    def of(self, prompt: Prompt, turn: int) -> Question | None:
        """A thought outlasts a training reply, so in odd turns a model answers at once, unless the user has chosen."""
        if turn % 2 and self._may_skip_thought and not _settle_thinking([*prompt.template_variables, *prompt.options]):
            unthinking = replace(prompt, template_variables={**prompt.template_variables, SWITCHES[0]: False})
            with suppress(PromptError):  # a template may refuse the switch, or an empty thought may not fit
                return Question(unthinking, self._preparer.prepare(unthinking), self._recipe)
        if id(prompt) not in self._left_out:
            try:
                return Question(prompt, self._preparer.prepare(prompt), self._recipe)
            except PromptError as error:
                self._left_out.add(id(prompt))
                if (count := len(self._left_out)) <= _MAX_WARNINGS:
                    _log.warning("left out%s: %s", ", with no more warnings" * (count == _MAX_WARNINGS), error)
        return None

    def encoded(self, prompts: Iterable[Prompt]) -> Iterator[EncodedPrompt]:
        for turn, prompt in enumerate(prompts):
            if question := self.of(prompt, turn):
                yield from encode_prompts(self._engine, [question.prompt], raw=self._raw)


def _settle_thinking(names: Iterable[str]) -> bool:
    """Whether one of these options or template variables may have a say in how a model thinks."""
    return any(word in name for name in names for word in ("think", "reason", "continue_final_message"))
