"""Flags that several commands share, as groups that a command takes as one parameter."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from typing import Annotated, Any, Self

from typer import Argument, Option

from foredraft.core.config import (
    DEFAULT_IMAGE_MAX_TOKENS,
    DEFAULT_MAX_IMAGE_PIXELS,
    DEFAULT_MAX_IMAGES,
    DEFAULT_MAX_NUM_BATCHED_TOKENS,
    DEFAULT_MAX_NUM_SEQS,
    DEFAULT_MODEL,
    DRAFTER_KEYWORDS,
    EngineConfig,
)
from foredraft.core.errors import OptionError
from foredraft.core.request import DEFAULT_MAX_TOKENS, GREEDY_BY_DEFAULT, SamplingParams


@dataclass
class TargetOptions:
    model: Annotated[str, Option(help="A hub id, a folder, a GGUF file, REPO:Q4_K_M or an Ollama model.")] = (
        DEFAULT_MODEL
    )
    lora: Annotated[
        list[str] | None, Option(help="A LoRA adapter for the model: a PEFT folder, a hub id or a GGUF.")
    ] = None
    mmproj: Annotated[str, Option(help="A GGUF model's vision part: a file, auto (the one beside it) or none.")] = (
        "auto"
    )
    weights: Annotated[str, Option(help="auto (the checkpoint's precision), fp32, bf16, int8 or int4.")] = "auto"
    backend: Annotated[str, Option(help="auto (a GPU if there is one), cpu, cuda or torch (the reference).")] = "auto"
    threads: Annotated[int | None, Option(help="For all ranks together. [default: one per usable core]")] = None
    max_model_len: Annotated[int | None, Option(help="Tokens in prompt and reply. [default: the model's]")] = None
    max_num_seqs: Annotated[int | None, Option(help=f"Requests run together. [default: {DEFAULT_MAX_NUM_SEQS}]")] = None
    max_num_batched_tokens: Annotated[int, Option(help="Rows in one pass.")] = DEFAULT_MAX_NUM_BATCHED_TOKENS
    kv_cache_memory_bytes: Annotated[int | None, Option(help="A cap on all caches and recurrent states.")] = None
    kv_cache_dtype: Annotated[str, Option(help="auto (by the weights), or int8, in half the memory of bf16.")] = "auto"
    max_images: Annotated[int, Option(help="The most images in a request.")] = DEFAULT_MAX_IMAGES
    max_image_pixels: Annotated[int, Option(help="The most pixels in an image.")] = DEFAULT_MAX_IMAGE_PIXELS
    image_max_tokens: Annotated[int, Option(help="A larger image is scaled down.")] = DEFAULT_IMAGE_MAX_TOKENS
    tensor_parallel_size: Annotated[int, Option(help="GPUs, or processes, that share the weights.")] = 1
    reasoning: Annotated[str, Option(help="Whether the model thinks first: on, off, or auto for its own way.")] = "auto"
    chat_template_kwargs: Annotated[
        str | None, Option(help="Variables for the chat template, as a JSON object.", metavar="JSON")
    ] = None

    def with_model(self, name: str | None) -> Self:
        """For the commands that take the model as an argument too."""
        if name is not None and self.model not in (name, DEFAULT_MODEL):
            raise OptionError("the model is named twice, as an argument and with --model; use one of them")
        return self if name is None else replace(self, model=name)

    def config(self, **defaults: Any) -> EngineConfig:
        return EngineConfig(**defaults | {name: value for name, value in self._values().items() if value is not None})

    def _values(self) -> dict[str, Any]:
        try:
            variables = None if self.chat_template_kwargs is None else json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError) as error:
            raise OptionError(f"--chat-template-kwargs must be a JSON object, in single quotes ({error})") from None
        if len(self.lora or ()) > 1:
            raise OptionError("--lora takes one adapter; combine several with PEFT's add_weighted_adapter()")
        return asdict(self) | {"chat_template_kwargs": variables, "lora": self.lora[0] if self.lora else None}


@dataclass
class EngineOptions(TargetOptions):
    drafter: Annotated[
        list[str] | None,
        Option(help=f"{', '.join(DRAFTER_KEYWORDS)}, a hub id or a folder. Repeatable. [default: auto]"),
    ] = None
    draft_tokens: Annotated[str, Option(help="auto (a tree sized by measured cost), or a fixed chain's length.")] = (
        "auto"
    )
    draft_weights: Annotated[str, Option(help="auto (int8 on the native kernels), fp32, bf16, int8 or int4.")] = "auto"
    draft_rope: Annotated[str, Option(help="The drafter's rotary layout: auto, split-half or interleaved.")] = "auto"
    verify: Annotated[str, Option(help="coupled (plain decoding's very tokens) or rejection (the ratio rule).")] = (
        "coupled"
    )

    def _values(self) -> dict[str, Any]:
        try:
            draft_tokens = "auto" if self.draft_tokens == "auto" else int(self.draft_tokens)
        except ValueError:
            raise OptionError(f"--draft-tokens must be auto or a whole number, not {self.draft_tokens!r}") from None
        return super()._values() | {"draft_tokens": draft_tokens}


@dataclass
class CachingOptions(EngineOptions):
    prefix_cache_bytes: Annotated[
        int | None, Option(help="Memory for the beginnings of finished requests; 0 for none. [default: by the model]")
    ] = None
    keep_learned: Annotated[
        bool, Option("--keep-learned", help="Keep on disk what the drafter learns from replies, for later runs.")
    ] = False


@dataclass
class ModelDefaultOptions:
    """Those whose defaults a model's generation_config.json may name."""

    temperature: Annotated[float | None, Option(help="0 is greedy decoding. [default: the model's]")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many tokens; 0 for all. [default: the model's]")] = None
    top_p: Annotated[
        float | None,
        Option(help="Sample among the fewest tokens whose probabilities sum to this. [default: the model's]"),
    ] = None
    min_p: Annotated[
        float | None,
        Option(help="Sample among the tokens at least this likely beside the best. [default: the model's]"),
    ] = None
    repetition_penalty: Annotated[
        float | None, Option(help="Scales down the tokens in the prompt and the reply. [default: the model's]")
    ] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass
class SamplingOptions(ModelDefaultOptions):
    max_tokens: Annotated[int, Option(help="The most tokens in a reply.")] = DEFAULT_MAX_TOKENS
    stop: Annotated[list[str] | None, Option(help="End a reply at this string. Repeatable.")] = None
    min_tokens: Annotated[int, Option(help="The fewest tokens in a reply.")] = 0
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    presence_penalty: Annotated[float, Option(help="Lowers the logit of each token in the reply.")] = 0
    frequency_penalty: Annotated[float, Option(help="The same, for every time that it appears.")] = 0
    logit_bias: Annotated[list[str] | None, Option(help="TOKEN_ID=BIAS, from -100 to 100. Repeatable.")] = None

    def params(self) -> SamplingParams:
        try:
            biases = {int(token): float(bias) for token, bias in (pair.split("=") for pair in self.logit_bias or ())}
        except ValueError:
            raise OptionError("--logit-bias must be a token id and a number, such as 504=-100") from None
        values: dict[str, Any] = self.given() | {"logit_bias": biases}
        return replace(GREEDY_BY_DEFAULT, **values)


ModelArgument = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")]
Limit = Annotated[int | None, Option(min=1, help="Use only the first N prompts of a file.")]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads flags from a signature, so each dataclass parameter is spread into its fields there."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    parameters = [p for p in own if p.name not in groups]
    parameters += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        built = {name: group(**{f.name: values.pop(f.name) for f in fields(group)}) for name, group in groups.items()}
        command(**built, **values)

    signature = inspect.Signature([p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters])
    gathered.__signature__ = signature  # type: ignore[attr-defined]
    gathered.__annotations__ = {p.name: p.annotation for p in parameters}
    return gathered
