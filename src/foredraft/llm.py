"""The Python API."""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any, Literal, Self, cast

from foredraft.chat.conversation import Conversation
from foredraft.chat.options import NO_OPTIONS, ChatOptions
from foredraft.core.config import (
    DEFAULT_IMAGE_MAX_TOKENS,
    DEFAULT_MAX_IMAGE_PIXELS,
    DEFAULT_MAX_IMAGES,
    DEFAULT_MAX_NUM_BATCHED_TOKENS,
    DEFAULT_MAX_NUM_SEQS,
    DEFAULT_MODEL,
    EngineConfig,
    Name,
)
from foredraft.core.errors import ForedraftError, OptionError, PromptError, blaming
from foredraft.core.request import GREEDY_BY_DEFAULT, Completion, Delta, SamplingParams
from foredraft.engine.core import Engine
from foredraft.engine.loading import load
from foredraft.engine.prompts import EncodedPrompt, encode_conversation, encode_raw
from foredraft.engine.reply import Reply

Prompt = str | Sequence[int]


class LLM:
    """A loaded model and its drafter. The options are the command's engine flags, in docs/reference/.

    Threads may share one: their requests run in the same batch. With no `params`, decoding is greedy, unless the
    model asks for sampling.
    """

    def __init__(
        self,
        model: Name = DEFAULT_MODEL,
        *,
        lora: Name | None = None,
        mmproj: Name = "auto",
        drafter: Name | Sequence[Name] | None = "auto",
        draft_tokens: int | Literal["auto"] = "auto",
        draft_rope: str = "auto",
        verify: str = "coupled",
        weights: str = "auto",
        draft_weights: str = "auto",
        backend: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int = DEFAULT_MAX_NUM_SEQS,
        max_num_batched_tokens: int = DEFAULT_MAX_NUM_BATCHED_TOKENS,
        kv_cache_memory_bytes: int | None = None,
        tensor_parallel_size: int = 1,
        threads: int | None = None,
        max_images: int = DEFAULT_MAX_IMAGES,
        max_image_pixels: int = DEFAULT_MAX_IMAGE_PIXELS,
        image_max_tokens: int = DEFAULT_IMAGE_MAX_TOKENS,
        prefix_cache_bytes: int | None = None,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        config = EngineConfig(
            model=model,
            lora=lora,
            mmproj=mmproj,
            drafter=drafter,
            draft_tokens=draft_tokens,
            draft_rope=draft_rope,
            verify=verify,
            weights=weights,
            draft_weights=draft_weights,
            backend=backend,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            tensor_parallel_size=tensor_parallel_size,
            threads=threads,
            max_images=max_images,
            max_image_pixels=max_image_pixels,
            image_max_tokens=image_max_tokens,
            prefix_cache_bytes=prefix_cache_bytes,
            reasoning=reasoning,
            chat_template_kwargs=chat_template_kwargs,
        )
        self._engine: Engine | None = load(config).engine()
        # The garbage collector can close an abandoned stream on any thread, even in the middle of a step.
        # So the lock is re-entrant, and replies wait in `_leaving` until the engine is not in use.
        self._lock = threading.RLock()
        self._in_use = False
        self._leaving: list[Reply] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights and the cache."""
        with self._lock:
            if self._engine:
                self._engine.target.group.close()
            self._engine = None

    def generate(
        self, prompts: str | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Continue raw texts or lists of token ids, with no chat template. Completions come in the prompts' order."""
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | Set):
            raise PromptError("prompts must be a list of strings or of token id lists")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise OptionError(f"there are {len(prompts)} prompts but {len(each)} params; give one, or one for each")
        with self._open() as engine:
            checked = []
            for index, prompt in enumerate(prompts):
                with blaming(f"prompts[{index}]"):
                    checked.append((encode_raw(engine, prompt), _checked(engine, each[index])))
        return self._complete(checked)

    def chat(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        """The assistant's next turn. A message's content is a string, or a list of text and image parts.

        `reasoning` ("on" or "off") and `chat_template_kwargs` come before the ones that this LLM was made with.
        """
        options = ChatOptions.of(reasoning, chat_template_kwargs)
        with self._open() as engine:
            request = encode_conversation(engine, messages, options), _checked(engine, params)
        return self._complete([request])[0]

    def stream(
        self,
        messages: Conversation | Prompt,
        params: SamplingParams | None = None,
        *,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Delta, None, None]:
        """The assistant's next turn as it is written; or, given text or token ids, their raw continuation.

        Bad input raises here, not at the first delta. Closing the generator cancels the request.
        """
        options = ChatOptions.of(reasoning, chat_template_kwargs)
        with self._open() as engine:
            if isinstance(messages, Mapping) or (
                isinstance(messages, Sequence) and any(isinstance(m, Mapping) for m in messages)
            ):
                prompt = encode_conversation(engine, cast(Conversation, messages), options)
            elif options != NO_OPTIONS:
                raise OptionError("reasoning and chat_template_kwargs apply to messages, not to a raw prompt")
            else:
                prompt = encode_raw(engine, cast(Prompt, messages))
            return self._deltas(prompt, _checked(engine, params))

    def _complete(self, requests: Sequence[tuple[EncodedPrompt, SamplingParams]]) -> list[Completion]:
        with self._submitted(requests) as replies:
            for reply in replies:
                while reply.finish_reason is None:
                    self._advance(reply)
            return [reply.completion(index) for index, reply in enumerate(replies)]

    def _deltas(self, prompt: EncodedPrompt, params: SamplingParams) -> Generator[Delta, None, None]:
        with self._submitted([(prompt, params)]) as (reply,):
            while True:
                with self._lock:
                    self._advance(reply)
                    delta = reply.take_delta()
                if delta.token_ids or delta.completion:
                    yield delta
                if delta.completion:
                    return

    def _advance(self, reply: Reply) -> None:
        with self._open() as engine:
            if reply.finish_reason is None:  # another thread's step may have finished it
                if not engine.is_running(reply):
                    raise ForedraftError("the request was lost when a step was interrupted; send it again")
                engine.step()

    @contextmanager
    def _submitted(self, requests: Sequence[tuple[EncodedPrompt, SamplingParams]]) -> Iterator[list[Reply]]:
        replies: list[Reply] = []
        # Outside the lock, so that other threads decode while a vision tower runs.
        seen = [(prompt.tokens, params, prompt.see(), prompt.extras) for prompt, params in requests]
        try:
            with self._open() as engine:
                replies.extend(engine.submit(*request) for request in seen)
            del engine  # a suspended stream must not keep the weights alive after close()
            yield replies
        finally:
            with self._lock:
                self._leaving += replies
                self._release_leaving()

    @contextmanager
    def _open(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                raise ForedraftError("this LLM is closed; make a new one")
            self._in_use = True
            try:
                yield self._engine
            finally:
                self._in_use = False
                self._release_leaving()

    def _release_leaving(self) -> None:
        if self._leaving and self._engine and not self._in_use:
            with self._open() as engine:
                while self._leaving:
                    engine.release(self._leaving.pop())


def _checked(engine: Engine, params: object) -> SamplingParams:
    if params is None:
        return GREEDY_BY_DEFAULT
    if not isinstance(params, SamplingParams):
        raise OptionError(f"params must be SamplingParams, not {type(params).__name__}")
    engine.check_params(params)
    return params
