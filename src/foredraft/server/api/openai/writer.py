"""A chat completion or a completion, whole or as chunks."""

import time
import uuid

from foredraft.server.api.answers import Json, dumps
from foredraft.server.api.delivery import Writer
from foredraft.server.api.generation import Generation
from foredraft.server.api.openai import schema
from foredraft.server.api.openai.choices import ChatChoice, Choice, TextChoice
from foredraft.server.api.openai.errors import error_body
from foredraft.server.errors import ApiError
from foredraft.tasks.events import Progress


class CompletionWriter(Writer):
    last_line = "data: [DONE]\n\n"

    def __init__(self, body: schema.Sampling, generation: Generation, model: str) -> None:
        self._body = body
        self._options = body.stream_options or schema.StreamOptions()
        self._generation = generation
        self._is_chat = isinstance(body, schema.ChatRequest)
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._choices = [self._choice(index) for index in range(generation.task.num_choices)]

    def add(self, progress: Progress) -> list[Json]:
        output, options = progress.output, self._options
        choice = self._labelled(self._choices[output.index].add(progress), output.index, output.token_ids)
        if options.include_drafts:
            choice["draft"] = output.step._asdict()
        head: Json = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        if options.include_usage or options.continuous_usage_stats:
            head["usage"] = self._usage() if options.continuous_usage_stats else None
        chunks = [head | {"choices": [choice]}]
        if options.include_usage and self._generation.is_over:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return chunks

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def whole(self) -> Json:
        token_ids = self._generation.token_ids
        choices = [self._labelled(choice.whole(), i, token_ids[i]) for i, choice in enumerate(self._choices)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def framed(self, messages: list[Json]) -> str:
        return "".join(f"data: {dumps(message)}\n\n" for message in messages)

    def _choice(self, index: int) -> Choice:
        task = self._generation.task
        with_logprobs = task.num_logprobs is not None
        if isinstance(self._body, schema.ChatRequest):
            return ChatChoice(with_logprobs, self._body.shows_reasoning)
        return TextChoice(self._generation.accepted.echoed[index // task.n] if task.echo else "", with_logprobs)

    def _labelled(self, choice: Json, index: int, token_ids: list[int]) -> Json:
        return {"index": index} | choice | ({"token_ids": token_ids} if self._body.return_token_ids else {})

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": usage.predicted_accepted,
                "rejected_prediction_tokens": usage.predicted - usage.predicted_accepted,
                "accepted_draft_tokens": usage.accepted,
                "rejected_draft_tokens": usage.drafted - usage.accepted,
            },
        }
