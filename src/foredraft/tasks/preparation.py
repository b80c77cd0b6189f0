"""From a task to what the engine can take, or to the reason why not."""

import logging
import threading
from array import array
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import cached_property, partial

from llguidance import LLMatcher

from foredraft.chat.conversation import text_of
from foredraft.chat.formats.base import ChatFormat
from foredraft.chat.thinking import Thinking
from foredraft.core.errors import OptionError
from foredraft.core.positions import Timeline
from foredraft.core.request import SamplingParams
from foredraft.engine.core import Engine
from foredraft.engine.prompts import EncodedPrompt, encode_conversation, encode_raw, tokenize
from foredraft.engine.reply import Extras
from foredraft.sampling.guide import Guide, Lexicon
from foredraft.tasks.constraints import Constraints
from foredraft.tasks.errors import FieldError, naming
from foredraft.tasks.outputs import Accepted
from foredraft.tasks.task import Chat, Detokenize, Generate, Task, Tokenize

_log = logging.getLogger(__name__)

Submission = tuple[list[int], SamplingParams, Timeline, Extras]
"""The arguments of `Engine.submit`."""


@dataclass(frozen=True)
class Prepared:
    accepted: Accepted
    submissions: list[Submission]
    grammar_param: str


class Preparer:
    def __init__(self, engine: Engine, *, counts_thinking: bool = True) -> None:
        """Without `counts_thinking`, only a task that needs the lexicon waits for it to be built."""
        self._engine = engine
        self._tokenizer = engine.tokenizer
        self._counts_thinking = counts_thinking

    @cached_property
    def lexicon(self) -> Lexicon | None:
        try:
            return Lexicon(self._tokenizer, self._engine.target.spec.vocab_size)
        except (ValueError, TypeError) as error:
            _log.warning("llguidance cannot read this tokenizer (%s), so grammars and logprobs are refused", error)
            return None

    def __call__(self, task: Task, abandoned: threading.Event | None = None) -> Prepared | list[int] | str:
        """Raises `CancelledError` soon after `abandoned` is set."""

        def proceed() -> None:
            if abandoned and abandoned.is_set():
                raise CancelledError

        match task:
            case Tokenize(Chat() as chat):
                return self._encode_chat(chat, proceed).tokens
            case Tokenize(str(text), add_special_tokens):
                with naming("prompt"):
                    return tokenize(self._engine, text, templated=not add_special_tokens)
            case Detokenize(tokens):
                with naming("tokens"):
                    self._engine.check_token_ids(tokens)
                return self._tokenizer.decode(tokens, shown=set(self._tokenizer.special_tokens.values()))
        assert isinstance(task, Generate)
        return self.checked(task, proceed)()

    def deferred(self, task: Generate) -> Callable[[], Prepared]:
        """As `checked`, for one of many tasks that wait: their grammars may not all fit in memory."""
        prepare = self.checked(task)
        return (lambda: self.checked(task)()) if _grammar_param(task) else prepare

    def checked(self, task: Generate, proceed: Callable[[], None] = lambda: None) -> Callable[[], Prepared]:
        """The cheap checks come first, then the prompt's length and the grammar. The result runs the vision tower."""
        chat = task.prompts if isinstance(task.prompts, Chat) else None
        self._check(task)
        prompts = (
            [self._after(task.context, self._encode_chat(chat, proceed))] if chat else self._encode_raw(task, proceed)
        )
        with naming("prediction"):
            prediction = tokenize(self._engine, task.prediction, templated=True) if task.prediction else []
            if len(prediction) > (most := self._engine.limits.max_model_len):
                raise OptionError(f"it has {len(prediction)} tokens, and no reply can have {most} (--max-model-len)")
        extras = replace(
            prompts[0].extras,
            prediction=array("q", prediction),
            num_logprobs=task.num_logprobs,
            prompt_logprobs=task.echo and task.num_logprobs is not None,
        )
        habits = self._tokenizer.template.habits
        form = habits.tool_format if chat and chat.toolbox else habits.format
        grammar, grammar_param = self._grammar(task, extras.thinking, form, proceed)
        accepted = Accepted(
            prompt_tokens=[prompt.tokens for prompt in prompts],
            echoed=self._echoed(task),
            thinking=extras.thinking,
            format=form,
        )
        guide = None
        if (self._counts_thinking or grammar or task.thinking_budget is not None) and self.lexicon:
            calls = form if grammar_param == "tools" else None
            guide = partial(Guide, self.lexicon, extras.thinking, task.thinking_budget, grammar, calls=calls)
        return lambda: Prepared(accepted, _submissions(task, prompts, extras, guide, proceed), grammar_param)

    def _check(self, task: Generate) -> None:
        with naming("logit_bias"):
            self._engine.check_token_ids(task.params.logit_bias or ())
        with naming("stop_token_ids"):
            self._engine.check_token_ids(task.params.stop_token_ids)
        for param, value in (("logprobs", task.num_logprobs), ("thinking_token_budget", task.thinking_budget)):
            if value is not None:
                self._require_lexicon(param)
        if (param := _grammar_param(task)) and task.params.ignore_eos:
            raise FieldError(f"a reply under {param} ends when it is complete; leave it out", "ignore_eos")

    def _encode_raw(self, task: Generate, proceed: Callable[[], None]) -> list[EncodedPrompt]:
        assert not isinstance(task.prompts, Chat)
        encoded = []
        for prompt in task.prompts:
            proceed()
            with naming("prompt"):
                if isinstance(prompt, str):
                    prompt = tokenize(self._engine, prompt, templated=not task.add_special_tokens)
                if isinstance(prompt, Sized):  # whatever else a program gives is named below
                    self._engine.limits.check_prompt_length(len(prompt))
                encoded.append(encode_raw(self._engine, prompt))
        return encoded

    def _after(self, context: Sequence[int], prompt: EncodedPrompt) -> EncodedPrompt:
        if not context:
            return prompt
        with naming("context"):
            return replace(prompt, tokens=encode_raw(self._engine, [*context, *prompt.tokens]).tokens)

    def _echoed(self, task: Generate) -> list[str]:
        if not task.echo or isinstance(task.prompts, Chat):
            return []
        return [prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt) for prompt in task.prompts]

    def _encode_chat(self, chat: Chat, proceed: Callable[[], None]) -> EncodedPrompt:
        with naming("chat_template_kwargs"):
            self._tokenizer.template.check_variables(chat.variables)
        with naming("reasoning_effort"):
            self._tokenizer.template.check_reasoning(chat)
        with naming("messages"):
            return encode_conversation(self._engine, chat.messages, chat, proceed)

    def _grammar(
        self, task: Generate, thinking: Thinking, form: ChatFormat, proceed: Callable[[], None]
    ) -> tuple[LLMatcher | None, str]:
        """The grammar that holds the reply, and the field that asked for it."""
        if not (param := _grammar_param(task)):
            return None, ""
        chat = task.prompts if isinstance(task.prompts, Chat) else None
        constraints = Constraints(self._require_lexicon(param), form if chat else None, proceed)
        matcher, output = constraints.for_output(task.output_format) if task.output_format else (None, None)
        if chat and chat.toolbox:
            matcher = constraints.for_tools(chat.toolbox, output)
        if matcher and chat and thinking is Thinking.OVER:
            with naming("messages"):
                matcher = constraints.past_header(matcher, form.thought.answer_header)
                if chat.continue_final_message:
                    matcher = constraints.continued(matcher, form.thought.answer_in(text_of(chat.messages[-1])))
        return matcher, param

    def _require_lexicon(self, param: str) -> Lexicon:
        if self.lexicon is None:
            raise FieldError("it is not available with this model's tokenizer", param)
        return self.lexicon


def _submissions(
    task: Generate,
    prompts: Sequence[EncodedPrompt],
    extras: Extras,
    guide: Callable[[], Guide] | None,
    proceed: Callable[[], None],
) -> list[Submission]:
    params = task.params
    submissions = []
    for prompt in prompts:
        with naming("messages"):
            timeline = prompt.see(task.cache_salt)
        for choice in range(task.n):
            proceed()
            seeded = params if params.seed is None else replace(params, seed=(params.seed + choice) % 2**64)
            submissions.append((prompt.tokens, seeded, timeline, replace(extras, guide=guide() if guide else None)))
    return submissions


def _grammar_param(task: Generate) -> str:
    toolbox = task.prompts.toolbox if isinstance(task.prompts, Chat) else None
    if toolbox and (task.output_format or toolbox.constrained):
        return "tools"
    return task.output_format.param if task.output_format else ""
