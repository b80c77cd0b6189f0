"""From a request for a response to a task for the engine."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from foredraft.chat.tools import Message
from foredraft.server.api import tasks
from foredraft.server.api.answers import Json
from foredraft.server.api.census import Census
from foredraft.server.api.responses import schema
from foredraft.server.api.responses.store import Store
from foredraft.server.api.responses.tools import INPUT, Tools, function_name
from foredraft.server.api.transcript import Part, Transcript, call, image_part, text_part, unsealed
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig
from foredraft.tasks.task import Chat, Generate, OutputFormat

PARAMS = {"messages": "input", "reasoning_effort": "reasoning.effort", "logprobs": "top_logprobs"}

_ITEM: TypeAdapter[schema.Item] = TypeAdapter(schema.Item)


class Recall:
    """What one request takes from the store. That has a body's limits, or short requests could build up any size."""

    def __init__(self, store: Store, config: ServerConfig, census: Census, hold: Callable[[int], None]) -> None:
        self._store = store
        self._config = config
        self._census = census
        self._hold = hold
        self._num_bytes = 0

    def turns(self, id: str | None) -> list[Message]:
        param = "previous_response_id"
        return json.loads(self._counted(self._store.get(id, param).turns, param)) if id else []

    def item(self, id: str) -> schema.Item:
        return _ITEM.validate_python(json.loads(self._counted(self._store.item(id, "input"), "input")))

    def _counted(self, text: str, param: str) -> str:
        self._num_bytes += len(text)
        if self._num_bytes > (most := self._config.max_body_bytes):
            raise ApiError(f"the stored conversation is larger than {most} bytes (--max-body-bytes)", param, 413)
        self._hold(len(text))
        self._census.count(text.encode(), param)
        return text


class Conversation:
    def __init__(self, body: schema.CountRequest, recall: Recall) -> None:
        given = body.input
        if isinstance(given, str):
            given = [schema.Message(type="message", role="user", content=given)]
        items = [recall.item(item.id) if isinstance(item, schema.Reference) else item for item in given]
        added = [tool for item in items if isinstance(item, schema.AdditionalTools) for tool in item.tools]
        self.tools = Tools([*body.tools, *added])
        self._body = body
        self._turns = _turns(recall.turns(body.previous_response_id), items)

    def chat(self) -> Chat:
        """Instructions hold for one response, and are not stored with the conversation."""
        body, turns = self._body, self._turns
        if body.reasoning.context == "current_turn":
            turns = _without_old_reasoning(turns)
        if body.instructions:
            turns = [{"role": "system", "content": body.instructions}, *turns]
        if not turns:
            raise ApiError("it is required", "input")
        return Chat(
            messages=turns,
            toolbox=self.tools.toolbox(body),
            variables=({"verbosity": body.text.verbosity} if body.text.verbosity else {}) | body.chat_template_kwargs,
            reasoning_effort=body.reasoning.effort,
            thinks_only_if_able=True,
        )

    def continued_by(self, output: Iterable[Json]) -> list[Message]:
        return _turns(self._turns, map(_ITEM.validate_python, output))


def task(body: schema.ResponseRequest, conversation: Conversation, config: ServerConfig) -> Generate:
    tasks.check_limit("top_logprobs", body.top_logprobs or 0, config, "max_logprobs")
    wants_logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in body.include
    sampling = body.model_dump(include={"temperature", "top_p", "top_k", "seed"})
    return Generate(
        prompts=conversation.chat(),
        params=tasks.sampling_params(config, max_tokens=body.max_output_tokens, **sampling),
        num_logprobs=body.top_logprobs or 0 if wants_logprobs else None,
        output_format=_output_format(body.text.format),
        cache_salt=(body.cache_salt or "").encode(),
    )


def _output_format(form: schema.PlainFormat | schema.SchemaFormat) -> OutputFormat | None:
    if isinstance(form, schema.SchemaFormat):
        return OutputFormat("text.format", "json", form.schema_, lenient=not form.strict)
    return OutputFormat("text.format", "json", tasks.ANY_OBJECT) if form.type == "json_object" else None


@dataclass
class _Reply:
    """The items that the model wrote in one turn."""

    thoughts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)


def _turns(earlier: Sequence[Message], items: Iterable[schema.Item]) -> list[Message]:
    transcript = Transcript(earlier)
    spoken = (item for item in items if not isinstance(item, schema.AdditionalTools | schema.Search))
    for is_own, run in itertools.groupby(spoken, _is_the_models):
        if is_own:
            for reply in _replies(run):
                if any(reply.thoughts) or reply.parts or reply.calls:
                    transcript.reply("\n\n".join(filter(None, reply.thoughts)), reply.parts, reply.calls)
            continue
        for item in run:
            if isinstance(item, schema.CallOutput):
                transcript.result(item.call_id, _parts(item.output))
            elif isinstance(item, schema.Message):
                transcript.say(item.role, _parts(item.content))
    return transcript.turns


def _is_the_models(item: schema.Item) -> bool:
    return item.role == "assistant" if isinstance(item, schema.Message) else not isinstance(item, schema.CallOutput)


def _replies(items: Iterable[schema.Item]) -> Iterator[_Reply]:
    """An answer ends a turn, unless calls go with it: their results must follow that same turn."""
    reply = _Reply()
    for item in items:
        if isinstance(item, schema.Message | schema.Reasoning) and reply.parts and not reply.calls:
            yield reply
            reply = _Reply()
        match item:
            case schema.Reasoning():
                shown = "\n\n".join(part.text for part in item.content or item.summary)
                reply.thoughts.append(shown or unsealed(item.encrypted_content))
            case schema.Message():
                reply.parts += _parts(item.content)
            case schema.FunctionCall():
                reply.calls.append(call(item.call_id, function_name(item.name, item.namespace), item.arguments))
            case schema.CustomCall():
                reply.calls.append(call(item.call_id, function_name(item.name, item.namespace), {INPUT: item.input}))
    yield reply


def _parts(content: schema.Content) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: schema.TextPart | schema.ImagePart | schema.RefusalPart) -> Part:
    if isinstance(part, schema.ImagePart):
        return image_part(part.image_url, "high" if part.detail == "original" else part.detail)
    return text_part(part.refusal if isinstance(part, schema.RefusalPart) else part.text)


def _without_old_reasoning(turns: list[Message]) -> list[Message]:
    start = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    old = [{key: value for key, value in turn.items() if key != "reasoning_content"} for turn in turns[:start]]
    return old + turns[start:]
