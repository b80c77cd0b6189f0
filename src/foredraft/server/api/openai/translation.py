"""From a request's body to a task for the engine, checking what no single field shows."""

import re
import secrets
from collections.abc import Sequence
from typing import Any, TypeVar

from foredraft.chat.tools import Toolbox
from foredraft.core.request import SamplingParams
from foredraft.server.api import tasks
from foredraft.server.api.openai import schema
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig
from foredraft.tasks.task import Chat, Generate, OutputFormat, Tokenize
from foredraft.tasks.toolboxes import declared_function

_COPIED = {"temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "stop_token_ids", "ignore_eos", "speculate"}
_COPIED |= {"presence_penalty", "frequency_penalty"}
_COMPLETION_TOKENS = 16
_NO_LIMIT = -1

_Value = TypeVar("_Value")


def chat_task(body: schema.ChatRequest, config: ServerConfig) -> Generate:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("it needs logprobs to be true", "top_logprobs")
    tasks.check_limit("top_logprobs", body.top_logprobs or 0, config, "max_logprobs")
    reasoning = body.reasoning
    effort = _one_of({"reasoning_effort": body.reasoning_effort, "reasoning.effort": reasoning.effort})
    switch = _one_of({"enable_thinking": body.enable_thinking, "reasoning.enabled": reasoning.enabled})
    budget = _one_of(
        {"thinking_token_budget": body.thinking_token_budget, "reasoning.max_tokens": reasoning.max_tokens}
    )
    limits = {"max_tokens": body.max_tokens, "max_completion_tokens": body.max_completion_tokens}
    return _task(
        body,
        config,
        _one_of(limits | {"n_predict": body.n_predict}),
        prompts=_chat(body, body.messages, _toolbox(body), effort, switch),
        num_logprobs=body.top_logprobs or 0 if body.logprobs else None,
        thinking_budget=budget,
    )


def completion_task(body: schema.CompletionRequest, config: ServerConfig) -> Generate:
    several = isinstance(body.prompt, list) and bool(body.prompt) and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    tasks.check_limit("prompt", len(prompts), config, "max_prompts")
    tasks.check_limit("logprobs", body.logprobs or 0, config, "max_logprobs")
    if body.best_of not in (None, body.n):
        raise ApiError("only the value of n is supported", "best_of")
    max_tokens = _one_of({"max_tokens": body.max_tokens, "n_predict": body.n_predict})
    return _task(
        body,
        config,
        _COMPLETION_TOKENS if max_tokens is None else max_tokens,
        prompts=prompts,
        num_logprobs=body.logprobs,
        echo=body.echo,
        only_scores=body.max_tokens == 0,
        add_special_tokens=body.add_special_tokens,
    )


def tokenize_task(body: schema.TokenizeRequest) -> Tokenize:
    if body.messages is None and body.prompt is not None:
        if given := sorted(body.model_fields_set & schema.Templating.model_fields.keys()):
            raise ApiError("it applies to messages, not to a prompt", given[0])
        return Tokenize(body.prompt, body.add_special_tokens is not False)
    if body.messages is None or body.prompt is not None:
        raise ApiError("give either a prompt or messages", "prompt")
    if body.add_special_tokens:
        raise ApiError("a chat template writes its own special tokens; leave it out", "add_special_tokens")
    toolbox = tasks.toolbox(_functions(body))
    return Tokenize(_chat(body, body.messages, toolbox, body.reasoning_effort, body.enable_thinking), False)


def _one_of(values: dict[str, _Value | None]) -> _Value | None:
    """The value of a field that servers have several names for."""
    given = {param: value for param, value in values.items() if value is not None}
    if len(set(given.values())) > 1:
        first, *others = given
        raise ApiError(f"it differs from {' or '.join(others)}; give one of them", first)
    return next(iter(given.values()), None)


def _task(body: schema.Sampling, config: ServerConfig, max_tokens: int | None, **fields: Any) -> Generate:
    tasks.check_limit("n", body.n, config, "max_n")
    if body.stream_options and not body.stream:
        raise ApiError("it needs stream to be true", "stream_options")
    if body.prediction and not body.speculate:
        raise ApiError("a prediction is a draft, and speculate is false; leave one out", "prediction")
    content = body.prediction.content if body.prediction else ""
    prediction = content if isinstance(content, str) else "".join(part.text for part in content)
    params = _params(body, config, None if max_tokens == _NO_LIMIT else max_tokens)
    return Generate(
        params=params,
        n=body.n,
        output_format=_output_format(body),
        prediction=prediction,
        cache_salt=(body.cache_salt or "").encode() if body.cache_prompt else secrets.token_bytes(),
        **fields,
    )


def _params(body: schema.Sampling, config: ServerConfig, max_tokens: int | None) -> SamplingParams:
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise ApiError(f"it is above max_tokens, {max_tokens}", "min_tokens")
    if not all(re.fullmatch(r"[0-9]{1,10}", token) for token in body.logit_bias):
        raise ApiError("its keys must be token ids", "logit_bias")
    biases = {int(token): bias for token, bias in body.logit_bias.items()}
    copied = body.model_dump(include=_COPIED)
    if penalty := _one_of({"repetition_penalty": body.repetition_penalty, "repeat_penalty": body.repeat_penalty}):
        copied["repetition_penalty"] = penalty
    # A request for no tokens, which scores its prompt, runs as one for a single token.
    return tasks.sampling_params(
        config, stops, max_tokens=1 if max_tokens == 0 else max_tokens, logit_bias=biases, **copied
    )


def _output_format(body: schema.Sampling) -> OutputFormat | None:
    wanted, structured = body.response_format, body.structured_outputs or schema.StructuredOutputs()
    if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError("it goes with the type json_schema, and with no other", "response_format.json_schema")
    described = wanted.json_schema.schema_ if wanted and wanted.json_schema else tasks.ANY_OBJECT
    lenient = bool(wanted and wanted.json_schema and not wanted.json_schema.strict)
    candidates = [
        OutputFormat("response_format", "json", described if wanted and wanted.type != "text" else None, lenient),
        OutputFormat("structured_outputs.json", "json", structured.json_),
        OutputFormat("structured_outputs.json_object", "json", tasks.ANY_OBJECT if structured.json_object else None),
        OutputFormat("structured_outputs.regex", "regex", structured.regex),
        OutputFormat("structured_outputs.choice", "choice", structured.choice),
        OutputFormat("guided_json", "json", body.guided_json),
        OutputFormat("guided_regex", "regex", body.guided_regex),
        OutputFormat("guided_choice", "choice", body.guided_choice),
        OutputFormat("structured_outputs.grammar", "grammar", structured.grammar),
        OutputFormat("guided_grammar", "grammar", body.guided_grammar),
        OutputFormat("grammar", "grammar", body.grammar or None),  # llama.cpp's clients send an empty one for none
        OutputFormat("json_schema", "json", body.json_schema, lenient=True),
    ]
    given = [candidate for candidate in candidates if candidate.value is not None]
    if len(given) > 1:
        raise ApiError(f"it cannot be combined with {given[0].param}", given[1].param)
    return given[0] if given else None


def _functions(body: schema.Templating) -> list[dict[str, Any]]:
    return [declared_function(**tool.function.model_dump()) for tool in body.tools]


def _toolbox(body: schema.ChatRequest) -> Toolbox | None:
    functions, parallel = _functions(body), body.parallel_tool_calls
    mode: str
    allowed: set[str] | None
    match body.tool_choice:
        case schema.NamedTool(function=function):
            mode, allowed, parallel = "required", {function.name}, False
        case schema.ToolSubset(allowed_tools=subset):
            mode, allowed = subset.mode, {tool.function.name for tool in subset.tools}
        case str(mode):
            allowed = None
    return tasks.toolbox(functions, mode, allowed, parallel=parallel)


def _chat(
    body: schema.Templating,
    messages: Sequence[schema.Message],
    toolbox: Toolbox | None,
    effort: str | None,
    switch: bool | None,
) -> Chat:
    if body.continue_final_message and body.add_generation_prompt:
        raise ApiError("it cannot be combined with add_generation_prompt", "continue_final_message")
    variables = {"enable_thinking": switch, "verbosity": body.verbosity}
    return Chat(
        messages=[_turn(message, f"messages[{index}]") for index, message in enumerate(messages)],
        toolbox=toolbox,
        variables={name: value for name, value in variables.items() if value is not None} | body.chat_template_kwargs,
        reasoning="off" if switch is False else "auto",  # whatever the variables say
        reasoning_effort=effort,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def _turn(message: schema.Message, param: str) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise ApiError("it is required", f"{param}.content")
    turn = message.model_dump(include={"role", "content", "name", "tool_call_id", "tool_calls"}, exclude_none=True)
    turn["content"] = turn.get("content") or message.refusal or ""
    if isinstance(turn["content"], list):
        turn["content"] = [{"type": "text", "text": p["refusal"]} if "refusal" in p else p for p in turn["content"]]
    details = message.reasoning_details
    detailed = "".join(each.text or "" for each in details) or "".join(each.summary or "" for each in details)
    if reasoning := message.reasoning_content or message.reasoning or detailed:
        turn["reasoning_content"] = reasoning
    return turn
