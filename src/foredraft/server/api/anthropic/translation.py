"""From a request for a message to a task for the engine."""

import re
from collections.abc import Iterator, Sequence

from foredraft.server.api import tasks
from foredraft.server.api.anthropic import schema
from foredraft.server.api.anthropic.errors import NO_THREADS
from foredraft.server.api.anthropic.tools import toolbox
from foredraft.server.api.transcript import Part, Transcript, call, image_part, text_part, unsealed
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig
from foredraft.tasks.task import Chat, Generate, OutputFormat

PARAMS = {"stop": "stop_sequences", "reasoning_effort": "output_config.effort", "thinking_token_budget": "thinking"}

# Claude Code's note to Anthropic's servers. It changes from request to request, and would void the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def task(body: schema.MessageRequest, config: ServerConfig) -> Generate:
    if body.thread is not None:
        raise ApiError("this server keeps no threads; send the whole conversation", "thread", code=NO_THREADS)
    sampling = body.model_dump(include={"max_tokens", "temperature", "top_p", "top_k", "seed"})
    form = body.output_config.format or body.output_format
    return Generate(
        prompts=chat(body),
        params=tasks.sampling_params(config, body.stop_sequences, **sampling),
        output_format=OutputFormat("output_config.format", "json", form.schema_) if form else None,
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        cache_salt=(body.cache_salt or "").encode(),
    )


def chat(body: schema.CountRequest) -> Chat:
    transcript = _transcript(body)
    if not transcript.turns:
        raise ApiError("they are all empty", "messages")
    reasoning = "auto" if body.thinking is None else "off" if body.thinking.type == "disabled" else "on"
    configs = [body.output_config, *(each.output_config for each in body.messages if each.role == "system")]
    effort = next(filter(None, (config.effort for config in reversed(configs))), None)
    return Chat(
        messages=transcript.turns,
        toolbox=toolbox(body),
        variables=body.chat_template_kwargs,
        reasoning=reasoning,
        reasoning_effort=effort if reasoning == "on" else None,  # or it would turn thinking on
        thinks_only_if_able=True,
        add_generation_prompt=not transcript.ends_in_begun_reply,
        continue_final_message=transcript.ends_in_begun_reply,
    )


def _transcript(body: schema.CountRequest) -> Transcript:
    transcript = Transcript()
    texts = (_BILLING_LINE.sub("", part["text"]) for part in _parts(body.system))
    if system := [text_part(text) for text in texts if text]:
        transcript.say("system", system)
    last_user = max((index for index, message in enumerate(body.messages) if message.role == "user"), default=0)
    for index, message in enumerate(body.messages):
        if isinstance(message, schema.UserMessage):
            _add_user(transcript, message)
        elif isinstance(message, schema.AssistantMessage):
            _add_reply(transcript, message)
        elif (message.clear_at == "never" or index > last_user) and (parts := list(_parts(message.content))):
            transcript.say("system", parts)
    return transcript


def _add_user(transcript: Transcript, message: schema.UserMessage) -> None:
    results = [block for block in message.content if isinstance(block, schema.ToolResultBlock)]
    for result in results:
        failure = [text_part("The tool failed.")] if result.is_error else []
        transcript.result(result.tool_use_id, [*failure, *_parts(result.content)])
    if (parts := list(_parts(message.content))) or not results:
        transcript.say("user", parts)


def _add_reply(transcript: Transcript, message: schema.AssistantMessage) -> None:
    blocks = [] if isinstance(message.content, str) else message.content
    thoughts = [each.thinking or unsealed(each.signature) for each in blocks if isinstance(each, schema.ThinkingBlock)]
    calls = [call(each.id, each.name, each.input) for each in blocks if isinstance(each, schema.ToolUseBlock)]
    parts = list(_parts(message.content))
    if any(thoughts) or calls or parts:
        transcript.reply("\n\n".join(filter(None, thoughts)), parts, calls)


def _parts(content: str | Sequence[object]) -> Iterator[Part]:
    """Of the blocks that are to be read."""
    for block in [content] if isinstance(content, str) else content:
        match block:
            case str(text) | schema.TextBlock(text=text) if text:
                yield text_part(text)
            case schema.ImageBlock(source=schema.UrlSource(url=url)):
                yield image_part(url)
            case schema.ImageBlock(source=schema.Base64Source(media_type=kind, data=data)):
                yield image_part(f"data:{kind};base64,{data}")
            case schema.DocumentBlock(source=source):
                yield from _parts([block.title, block.context])
                yield from _parts(source.data if isinstance(source, schema.TextSource) else source.content)
            case schema.SearchResultBlock():
                yield from _parts([block.title, block.source, *block.content])
            case schema.ToolReferenceBlock():
                yield text_part(f"The tool {block.tool_name} can now be called.")
