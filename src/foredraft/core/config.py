"""The engine's options, checked once."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foredraft.core.errors import OptionError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MAX_NUM_SEQS = 32
DEFAULT_MAX_NUM_BATCHED_TOKENS = 512
DEFAULT_MAX_IMAGES = 16
DEFAULT_MAX_IMAGE_PIXELS = 64 << 20
DEFAULT_IMAGE_MAX_TOKENS = 1536
MOST_IMAGE_PIXELS = 178_956_970  # Pillow opens nothing larger
MAX_THREADS = 1024
PRECISION_CHOICES = ("auto", "fp32", "bf16", "int8", "int4")
KEYWORD_METHODS = ("mtp", "table", "ngram")  # files in drafters/
DRAFTER_KEYWORDS = ("auto", "none", "bundled", *KEYWORD_METHODS)

Name = str | os.PathLike[str]


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def lasting(name: Name, keywords: Sequence[str] = ()) -> str:
    """A name that still holds in another working directory. A file stays a link, since its parts lie beside that."""
    folder, colon, tag = os.fspath(name).rpartition(":")
    if name in keywords:
        return os.fspath(name)
    if os.path.isdir(name):
        return os.path.realpath(name)
    if os.path.isfile(name):
        return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))
    has_ggufs = os.path.isdir(folder) and any(each.lower().endswith(".gguf") for each in os.listdir(folder))
    return os.path.realpath(folder) + colon + tag if has_ggufs else os.fspath(name)


def check_count(option: str, value: object, *, least: int = 1, most: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise OptionError(f"{option} ({flag(option)}) must be a whole number of at least {least}, not {value!r}")
    if most is not None and value > most:
        raise OptionError(f"{option} ({flag(option)}) must be at most {most}, not {value}")


def check_choice(option: str, value: object, supported: Sequence[str]) -> None:
    if value not in supported:
        raise OptionError(f"{option} ({flag(option)}) must be {' or '.join(supported)}, not {value!r}")


def check_templating(reasoning: object, variables: object) -> None:
    check_choice("reasoning", reasoning, ["auto", "on", "off"])
    if variables is not None and not (isinstance(variables, Mapping) and all(isinstance(n, str) for n in variables)):
        raise OptionError(f"chat_template_kwargs (--chat-template-kwargs) must map names to values, not {variables!r}")


@dataclass(frozen=True)
class EngineConfig:
    model: Name = DEFAULT_MODEL
    drafter: Name | Sequence[Name] | None = "auto"
    draft_tokens: int | Literal["auto"] = "auto"
    draft_rope: str = "auto"
    verify: str = "coupled"
    weights: str = "auto"
    draft_weights: str = "auto"
    backend: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = DEFAULT_MAX_NUM_SEQS
    max_num_batched_tokens: int = DEFAULT_MAX_NUM_BATCHED_TOKENS
    kv_cache_memory_bytes: int | None = None
    tensor_parallel_size: int = 1
    threads: int | None = None
    max_images: int = DEFAULT_MAX_IMAGES
    max_image_pixels: int = DEFAULT_MAX_IMAGE_PIXELS
    image_max_tokens: int = DEFAULT_IMAGE_MAX_TOKENS
    prefix_cache_bytes: int | None = None
    reasoning: str = "auto"
    chat_template_kwargs: Mapping[str, Any] | None = None
    lora: Name | None = None
    keep_learned: bool = False
    mmproj: Name = "auto"
    kv_cache_dtype: str = "auto"
    idle_learning: bool = False  # only the commands that wait for their user have idle time

    def __post_init__(self) -> None:
        _check_name("model", self.model)
        if not isinstance(self.mmproj, str | os.PathLike) or not os.fspath(self.mmproj):
            raise OptionError(f"mmproj (--mmproj) must be a GGUF file, auto or none, not {self.mmproj!r}")
        if self.lora is not None:
            _check_name("lora", self.lora)
        check_choice("draft_rope", self.draft_rope, ["auto", "split-half", "interleaved"])
        check_choice("verify", self.verify, ["coupled", "rejection"])
        check_choice("weights", self.weights, PRECISION_CHOICES)
        check_choice("draft_weights", self.draft_weights, PRECISION_CHOICES)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, ["auto", "int8"])
        check_choice("backend", self.backend, ["auto", "cpu", "cuda", "torch"])
        check_templating(self.reasoning, self.chat_template_kwargs)
        if not isinstance(self.keep_learned, bool):
            raise OptionError(f"keep_learned must be True or False, not {self.keep_learned!r}")
        for option in (
            "max_num_seqs",
            "max_num_batched_tokens",
            "tensor_parallel_size",
            "max_images",
            "image_max_tokens",
        ):
            check_count(option, getattr(self, option))
        check_count("max_image_pixels", self.max_image_pixels, most=MOST_IMAGE_PIXELS)
        for option in ("max_model_len", "kv_cache_memory_bytes"):
            if getattr(self, option) is not None:
                check_count(option, getattr(self, option))
        if self.prefix_cache_bytes is not None:
            check_count("prefix_cache_bytes", self.prefix_cache_bytes, least=0)
        if self.threads is not None:
            check_count("threads", self.threads, most=MAX_THREADS)
        if self.threads is not None and self.threads < self.tensor_parallel_size:
            raise OptionError(f"{self.tensor_parallel_size} ranks cannot share --threads {self.threads}; raise it")
        self._check_drafting()

    @property
    def drafter_names(self) -> list[Name]:
        """A `str` may be a keyword such as "auto". A path object is always a folder."""
        if self.drafter is None:
            return ["none"]
        if isinstance(self.drafter, str) or not isinstance(self.drafter, Sequence):
            return [self.drafter]
        return list(self.drafter) or ["none"]

    @property
    def planned(self) -> bool:
        """The ratio rule's tokens depend on the draft's length, so it always has a fixed chain."""
        return self.draft_tokens == "auto" and self.verify == "coupled"

    @property
    def works_while_idle(self) -> bool:
        """Under the ratio rule a seed's tokens depend on the drafter, so that one stays as it is."""
        return self.idle_learning and self.verify == "coupled"

    def _check_drafting(self) -> None:
        names = self.drafter_names
        for name in names:
            _check_name("drafter", name)
        if len(names) > 1:
            if keyword := next((name for name in names if name in ("auto", "none")), None):
                raise OptionError(f"--drafter {keyword} cannot be merged with others; name each drafter that you want")
            if len(set(names)) < len(names):
                raise OptionError("a --drafter is named twice; name each once")
            if self.verify == "rejection":
                raise OptionError("--verify rejection takes one chain, so one --drafter; or use --verify coupled")
        if self.draft_tokens != "auto":
            check_count("draft_tokens", self.draft_tokens)


def _check_name(option: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise OptionError(f"{option} ({flag(option)}) must be a hub id or a folder, not {value!r}")
