"""A prompt file's record, with its options taken as the server takes those of a request."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from foredraft.chat.tools import Toolbox
from foredraft.core.errors import OptionError, PromptError, blaming
from foredraft.core.request import SamplingParams
from foredraft.engine.core import Engine
from foredraft.prompts import Prompt
from foredraft.server.api.openai import schema, translation
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig
from foredraft.tasks.answers import Answer, Desk
from foredraft.tasks.errors import in_one_line
from foredraft.tasks.options import PLAIN_REPLY, ReplyOptions
from foredraft.tasks.preparation import Prepared, Submission
from foredraft.tasks.task import Chat, Generate

_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}
_MOST_REPLIES = 1024
# A server's limits keep its clients from one another, and only `serve` has their flags.
_UNLIMITED = ServerConfig(max_n=sys.maxsize, max_stops=sys.maxsize, max_stop_length=sys.maxsize)


def sampling_params(prompt: Prompt, defaults: SamplingParams, command: str) -> SamplingParams:
    """The record's own, and `defaults` for the rest. An option of any other kind is refused."""
    others = {name: value for name, value in prompt.options.items() if name not in _SAMPLING_FIELDS}
    replace(prompt, options=others).refuse_options(command)
    with _blaming(prompt):
        return _chat_task(prompt, defaults).params if prompt.options else defaults


class RecordPreparer:
    """A record is checked at once. Call the result when it is due: a file's grammars and pictures may not all fit."""

    def __init__(
        self, engine: Engine, params: SamplingParams, *, raw: bool = False, options: ReplyOptions = PLAIN_REPLY
    ) -> None:
        """`params` and `options` count where a record names none of its own."""
        self._desk = Desk(engine)
        self._params = engine.with_defaults(params)
        self._raw = raw
        self._options = options

    def prepare(self, prompt: Prompt) -> Callable[[], list[Submission]]:
        prepare = self._checked(prompt)[1]
        return lambda: prepare().submissions

    def answering(self, prompt: Prompt) -> Callable[[], list[Answer]]:
        """The result submits it."""
        task, prepare = self._checked(prompt)
        return lambda: self._desk.submit(task, prepare())

    def submit(self, prompt: Prompt, seed: int) -> list[Answer]:
        """For a record that is due now. `seed` counts if neither it nor the command has one."""
        with _blaming(prompt):
            task = self._task(prompt)
            if task.params.seed is None:
                task = replace(task, params=replace(task.params, seed=seed))
            return self._desk.submit(task, self._desk.preparer.checked(task)())

    def _checked(self, prompt: Prompt) -> tuple[Generate, Callable[[], Prepared]]:
        with _blaming(prompt):
            task = self._task(prompt)
            prepare = self._desk.preparer.deferred(task)
        return task, partial(_called, prompt, prepare)

    def _task(self, prompt: Prompt) -> Generate:
        has_strict_tool = any(tool["function"].get("strict") for tool in prompt.tools)
        if prompt.options.keys() <= _SAMPLING_FIELDS and not has_strict_tool:
            return self._plain_task(prompt)
        flags = self._options
        if flags.toolbox and not prompt.tools:
            prompt = replace(prompt, tools=[{"type": "function", "function": each} for each in flags.toolbox.functions])
            prompt = replace(prompt, options={"tool_choice": flags.tool_choice, **prompt.options})
        task = (_raw_task if self._raw else _chat_task)(prompt, self._params)
        if task.n > _MOST_REPLIES:
            raise PromptError(f'"n" asks for {task.n:,} replies, and a record may have {_MOST_REPLIES:,}; lower it')
        has_format = task.output_format or "response_format" in prompt.options
        return replace(
            task,
            output_format=task.output_format if has_format else flags.output_format,
            num_logprobs=task.num_logprobs if "logprobs" in prompt.options else flags.num_logprobs,
            prediction=task.prediction or flags.prediction,
            thinking_budget=flags.thinking_budget if task.thinking_budget is None else task.thinking_budget,
        )

    def _plain_task(self, prompt: Prompt) -> Generate:
        """It goes around the schema, which would refuse a data set's notes on its tools."""
        params = _chat_task(replace(prompt, tools=()), self._params).params if prompt.options else self._params
        if self._raw:
            return self._options.raw_task(prompt.raw_text, params)
        options = replace(self._options, variables=prompt.template_variables)
        if prompt.tools:
            options = replace(options, toolbox=Toolbox(functions=[tool["function"] for tool in prompt.tools]))
        return options.chat_task(prompt.messages, params)


def _chat_task(prompt: Prompt, defaults: SamplingParams) -> Generate:
    """The messages go around the schema, which would refuse a data set's notes on them, and pictures from files."""
    templating = {"tools": list(prompt.tools), "chat_template_kwargs": dict(prompt.template_variables)}
    body = _body(prompt, defaults) | templating | {"messages": [{"role": "user", "content": ""}]}
    task = translation.chat_task(schema.ChatRequest.model_validate(body), _UNLIMITED)
    assert isinstance(task.prompts, Chat)
    return replace(task, prompts=replace(task.prompts, messages=[dict(message) for message in prompt.messages]))


def _raw_task(prompt: Prompt, defaults: SamplingParams) -> Generate:
    if templated := [name for name in prompt.options if name not in schema.CompletionRequest.model_fields]:
        raise PromptError(f'"{templated[0]}" needs the chat template; leave --raw out')
    body = _body(prompt, defaults) | {"prompt": prompt.raw_text}
    return translation.completion_task(schema.CompletionRequest.model_validate(body), _UNLIMITED)


def _body(prompt: Prompt, defaults: SamplingParams) -> dict[str, Any]:
    as_json = {
        "stop": list(defaults.stop_strings),
        "stop_token_ids": list(defaults.stop_token_ids),
        "logit_bias": {str(token): bias for token, bias in (defaults.logit_bias or {}).items()},
    }
    return asdict(defaults) | as_json | dict(prompt.options)


def _called(prompt: Prompt, prepare: Callable[[], Prepared]) -> Prepared:
    with _blaming(prompt):
        return prepare()


@contextmanager
def _blaming(prompt: Prompt) -> Iterator[None]:
    with blaming(prompt.origin):
        try:
            with in_one_line():
                yield
        except ValidationError as error:
            fault = max(error.errors(), key=lambda each: len(each["loc"]))
            raise PromptError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        except ApiError as error:
            raise PromptError(error.sentence) from None
        except OptionError as error:
            raise PromptError(str(error)) from None
