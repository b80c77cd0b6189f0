"""The Python API."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import starmap
from typing import Any, Literal, Self, Unpack, cast, overload

from foredraft.chat.conversation import Conversation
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
from foredraft.core.errors import OptionError, PromptError, blaming
from foredraft.core.request import GREEDY_BY_DEFAULT, Completion, Delta, Failure, Query, SamplingParams
from foredraft.engine.core import Engine
from foredraft.engine.loading import load
from foredraft.tasks.errors import in_one_line
from foredraft.tasks.options import ReplyKeywords, ReplyOptions, overridden
from foredraft.tasks.preparation import Prepared, Preparer
from foredraft.tasks.sharing import SharedEngine, Waiting
from foredraft.tasks.task import Generate

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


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
        kv_cache_dtype: str = "auto",
        tensor_parallel_size: int = 1,
        threads: int | None = None,
        max_images: int = DEFAULT_MAX_IMAGES,
        max_image_pixels: int = DEFAULT_MAX_IMAGE_PIXELS,
        image_max_tokens: int = DEFAULT_IMAGE_MAX_TOKENS,
        prefix_cache_bytes: int | None = None,
        keep_learned: bool = False,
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
            kv_cache_dtype=kv_cache_dtype,
            tensor_parallel_size=tensor_parallel_size,
            threads=threads,
            max_images=max_images,
            max_image_pixels=max_image_pixels,
            image_max_tokens=image_max_tokens,
            prefix_cache_bytes=prefix_cache_bytes,
            keep_learned=keep_learned,
            reasoning=reasoning,
            chat_template_kwargs=chat_template_kwargs,
        )
        self._shared = SharedEngine(load(config).engine())

    @classmethod
    def _around(cls, engine: Engine) -> Self:
        """For the commands, which load their own."""
        llm = cls.__new__(cls)
        llm._shared = SharedEngine(engine)
        return llm

    @property
    def _engine(self) -> Engine | None:
        return self._shared.engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights and the cache."""
        self._shared.close()

    def generate(
        self, prompts: str | Iterable[Prompt], params: Params = None, **options: Unpack[ReplyKeywords]
    ) -> list[Completion]:
        """Continue raw texts or lists of token ids, with no chat template. Completions come in the prompts' order."""
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | Set):
            raise PromptError("prompts must be a list of strings or of token id lists")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        return self._complete_all("prompts", ReplyOptions.of(options).raw_task, prompts, params)

    @overload
    def chat(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Completion: ...

    @overload
    def chat(
        self,
        messages: Sequence[Conversation],
        params: Params = None,
        *,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> list[Completion]: ...

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Completion | list[Completion]:
        """The assistant's next turn; or, given a list of conversations, that of each, in their order.

        A message's content is a string, or a list of text and image parts. `reasoning` ("on" or "off") and
        `chat_template_kwargs` come before the ones that this LLM was made with.
        """
        task_of = ReplyOptions.of(_keywords(options, reasoning, chat_template_kwargs)).chat_task
        if isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple):
            return self._complete_all("conversations", task_of, messages, params)
        task = task_of(cast(Conversation, messages), _checked(params))
        (completion,) = self._shared.results(iter([Waiting(0, "", partial(_prepared, task))]), return_errors=False)
        return cast(Completion, completion)

    def stream(
        self,
        messages: Conversation | Prompt,
        params: SamplingParams | None = None,
        *,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Generator[Delta, None, None]:
        """The assistant's next turn as it is written; or, given text or token ids, their raw continuation.

        Bad input raises here, not at the first delta. Closing the generator cancels the request.
        """
        task = _task(messages, params, ReplyOptions.of(_keywords(options, reasoning, chat_template_kwargs)))
        with in_one_line():
            return self._shared.deltas(task, self._shared.preparer.checked(task))

    def as_completed(
        self,
        queries: Iterable[Conversation | Prompt | Query],
        params: SamplingParams | None = None,
        *,
        return_errors: bool = False,
        reasoning: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ReplyKeywords],
    ) -> Generator[Completion | Failure, None, None]:
        """Each reply as it finishes, with its query's index as its `id`. A query is read only when it has a seat.

        A bad one raises once those before it are answered, or with `return_errors` gives a `Failure` and stops nothing.
        Closing the generator cancels what is running.
        """
        if not isinstance(queries, Iterable) or isinstance(queries, str | Mapping | Set):
            raise PromptError("queries must be a list or an iterator of conversations, raw prompts or Query objects")
        keywords = _keywords(options, reasoning, chat_template_kwargs)
        shared, params = ReplyOptions.of(keywords), _checked(params)

        def prepare(query: Query, preparer: Preparer) -> tuple[Generate, Prepared]:
            own = ReplyOptions.of(overridden(keywords, query.options)) if query.options else shared
            return _prepared(_task(query.prompt, query.params or params, own), preparer)

        def waiting(index: int, given: object) -> Waiting:
            query = given if isinstance(given, Query) else Query(given)
            return Waiting(index if query.id is None else query.id, f"queries[{index}]", partial(prepare, query))

        return self._shared.results(starmap(waiting, enumerate(queries)), return_errors=return_errors)

    def _complete_all(
        self, name: str, task_of: Callable[[Any, SamplingParams], Generate], prompts: Sequence[Any], params: Params
    ) -> list[Completion]:
        """A bad prompt is refused before any work is done."""
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise OptionError(f"there are {len(prompts)} {name} but {len(each)} params; give one, or one for each")
        preparer = self._shared.preparer
        waiting = []
        for index, prompt in enumerate(prompts):
            origin = f"{name}[{index}]"
            with blaming(origin), in_one_line():
                task = task_of(list(prompt) if isinstance(prompt, Iterator) else prompt, _checked(each[index]))
                waiting.append(Waiting(index, origin, partial(_when_due, task, preparer.deferred(task))))
        by_index = {result.id: result for result in self._shared.results(iter(waiting), return_errors=False)}
        return [cast(Completion, by_index[index]) for index in range(len(waiting))]


def _keywords(options: ReplyKeywords, reasoning: str, variables: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**options, "reasoning": reasoning, "chat_template_kwargs": variables}


def _task(prompt: Any, params: object, options: ReplyOptions) -> Generate:
    is_chat = isinstance(prompt, Mapping) or (
        isinstance(prompt, Sequence) and any(isinstance(each, Mapping) for each in prompt)
    )
    return (options.chat_task if is_chat else options.raw_task)(prompt, _checked(params))


def _checked(params: object) -> SamplingParams:
    if params is None:
        return GREEDY_BY_DEFAULT
    if not isinstance(params, SamplingParams):
        raise OptionError(f"params must be SamplingParams, not {type(params).__name__}")
    return params


def _prepared(task: Generate, preparer: Preparer) -> tuple[Generate, Prepared]:
    return task, preparer.checked(task)()


def _when_due(task: Generate, prepare: Callable[[], Prepared], _: Preparer) -> tuple[Generate, Prepared]:
    return task, prepare()
