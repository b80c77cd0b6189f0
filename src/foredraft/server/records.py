"""A prompt file's record, with its options taken as the server takes those of a request."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from foredraft.core.errors import OptionError, PromptError, blaming
from foredraft.core.positions import Timeline
from foredraft.core.request import SamplingParams
from foredraft.engine.core import Engine
from foredraft.engine.prompts import encode_prompts
from foredraft.engine.reply import Extras
from foredraft.prompts import Prompt
from foredraft.server.api.openai import schema, translation
from foredraft.server.errors import ApiError
from foredraft.server.process.preparation import Prepared, Preparer
from foredraft.server.process.traffic import Chat, Generate
from foredraft.server.settings import ServerConfig

Submission = tuple[list[int], SamplingParams, Timeline, Extras]
"""The arguments of `Engine.submit`."""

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
    def __init__(self, engine: Engine, params: SamplingParams, *, raw: bool = False) -> None:
        self._engine = engine
        self._params = engine.with_defaults(params)
        self._raw = raw

    def prepare(self, prompt: Prompt) -> Callable[[], list[Submission]]:
        """Checks it now. Call the result when it is due: a file's grammars and pictures may not all fit in memory."""
        has_strict_tool = any(tool["function"].get("strict") for tool in prompt.tools)
        if prompt.options.keys() <= _SAMPLING_FIELDS and not has_strict_tool:
            [encoded] = encode_prompts(self._engine, [prompt], raw=self._raw)
            params = sampling_params(prompt, self._params, "generate")
            if prompt.options:
                with _blaming(prompt):
                    self._engine.check_params(params)
            return lambda: [(encoded.tokens, params, encoded.see(), encoded.extras)]
        self._as_served(prompt)
        return lambda: self._as_served(prompt)

    def _as_served(self, prompt: Prompt) -> list[Submission]:
        with _blaming(prompt):
            task = (_raw_task if self._raw else _chat_task)(prompt, self._params)
            if task.n > _MOST_REPLIES:
                raise PromptError(f'"n" asks for {task.n:,} replies, and a record may have {_MOST_REPLIES:,}; lower it')
            prepared = self._preparer(task)
        assert isinstance(prepared, Prepared)
        return prepared.submissions

    @cached_property
    def _preparer(self) -> Preparer:
        """Its lexicon takes a moment to build, and most files need none."""
        return Preparer(self._engine)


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


@contextmanager
def _blaming(prompt: Prompt) -> Iterator[None]:
    with blaming(prompt.origin):
        try:
            yield
        except ValidationError as error:
            fault = max(error.errors(), key=lambda each: len(each["loc"]))
            raise PromptError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        except ApiError as error:
            raise PromptError(error.sentence) from None
        except OptionError as error:
            raise PromptError(str(error)) from None
