"""From one of Ollama's requests to a task for the engine."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from foredraft.chat.tools import Toolbox
from foredraft.server.api import tasks
from foredraft.server.api.ollama import schema
from foredraft.server.api.transcript import Part, Transcript, call, image_part, text_part
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig
from foredraft.tasks.task import Chat, Generate, OutputFormat
from foredraft.tasks.toolboxes import declared_function

CHAT_PARAMS = {"stop": "options.stop", "reasoning_effort": "think"}
GENERATE_PARAMS = CHAT_PARAMS | {"messages": "prompt"}

_NO_SEED = -1  # Ollama's default, which many clients spell out
_COPIED = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"}


def chat_task(body: schema.ChatRequest, config: ServerConfig) -> Generate:
    toolbox = tasks.toolbox([declared_function(**tool.function.model_dump()) for tool in body.tools])
    return _task(body, _chat(body, _transcript(body.messages), toolbox), config)


def generate_task(body: schema.GenerateRequest, config: ServerConfig) -> Generate:
    if body.raw:
        for param in ("system", "images", "context"):
            if getattr(body, param):
                raise ApiError("it cannot be combined with raw", param)
        return _task(body, [body.prompt], config)
    if body.images and body.context:
        raise ApiError("it cannot be combined with images; use /api/chat", "context")
    transcript = Transcript()
    if body.system:
        transcript.say("system", [text_part(body.system)])
    transcript.say("user", _parts(body.prompt, body.images))
    return replace(_task(body, _chat(body, transcript, None), config), context=body.context)


def _task(body: schema.Sampling, prompts: Chat | list[str], config: ServerConfig) -> Generate:
    tasks.check_limit("top_logprobs", body.top_logprobs, config, "max_logprobs")
    options = body.options
    params = tasks.sampling_params(
        config,
        [options.stop] if isinstance(options.stop, str) else options.stop,
        max_tokens=options.num_predict if options.num_predict > 0 else None,
        seed=None if options.seed == _NO_SEED else options.seed,
        repetition_penalty=1 if options.repeat_last_n == 0 else options.repeat_penalty,
        **options.model_dump(include=_COPIED),
    )
    described = tasks.ANY_OBJECT if body.format == "json" else body.format
    return Generate(
        prompts=prompts,
        params=params,
        num_logprobs=body.top_logprobs if body.logprobs else None,
        output_format=OutputFormat("format", "json", described, lenient=True) if body.format != "" else None,
        cache_salt=(body.cache_salt or "").encode(),
    )


def _chat(body: schema.Sampling, transcript: Transcript, toolbox: Toolbox | None) -> Chat:
    return Chat(
        messages=transcript.turns,
        toolbox=toolbox,
        variables=body.chat_template_kwargs,
        reasoning="auto" if body.think is None else "on" if body.think else "off",
        reasoning_effort=body.think or None if isinstance(body.think, str) else None,
        thinks_only_if_able=True,
        add_generation_prompt=not transcript.ends_in_begun_reply,
        continue_final_message=transcript.ends_in_begun_reply,
    )


def _transcript(messages: Sequence[schema.Message]) -> Transcript:
    """Calls and results may have no ids, which some templates need. A result then goes by its name, or its turn."""
    *earlier, last = messages
    if earlier and last.role == "assistant" and not (last.content or last.tool_calls):  # a place for the reply
        messages = earlier
    transcript = Transcript()
    unanswered = defaultdict[str | None, deque[str]](deque)  # ids by name, and all of them under None
    for number, message in enumerate(messages):
        parts = _parts(message.content, message.images)
        if message.role == "assistant":
            unanswered.clear()
            calls = []
            for index, each in enumerate(message.tool_calls):
                id, name = each.id or f"call_{number}_{index}", each.function.name
                calls.append(call(id, name, each.function.arguments))
                unanswered[name].append(id)
                unanswered[None].append(id)
            transcript.reply(message.thinking, parts, calls)
        elif message.role == "tool":
            ids = unanswered[message.tool_name] or unanswered[None]
            transcript.result(message.tool_call_id or (ids.popleft() if ids else None), parts)
        else:
            transcript.say(message.role, parts)
    return transcript


def _parts(text: str, images: Sequence[str]) -> list[Part]:
    return [*(image_part(f"data:;base64,{image}") for image in images), text_part(text)]
