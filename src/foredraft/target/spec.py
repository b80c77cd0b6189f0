"""What a target's config says about it, known before any weight is downloaded."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from foredraft.checkpoints import configs
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.config_keys import ClassKeys, check_target_keys
from foredraft.checkpoints.quantisation import Quantisation, quantisation
from foredraft.core.errors import CheckpointError, OptionError
from foredraft.layers.loader import Loader, Survey
from foredraft.layers.outline import Outline, Shapes
from foredraft.layers.rotary import Rotary
from foredraft.layers.stack import Stack
from foredraft.target.architecture import Architecture, architecture_of
from foredraft.vision.family import VisionFamily

HEAD = "lm_head.weight"
MTP_PREFIX = "mtp."

_ONLY_TEXT = "reads only text; leave the image out, or use a vision model"


@contextmanager
def blaming_header(is_gguf: bool) -> Iterator[None]:
    """The checks of a config speak of config.json, which a GGUF's user does not have."""
    try:
        yield
    except CheckpointError as error:
        if not is_gguf:
            raise
        raise type(error)(re.sub(r"(its )?config\.json", "its header", " ".join(str(error).split()))) from error


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    name: str
    architecture: Architecture
    config: configs.Config  # of the text model
    outline: Outline  # of its stack, undivided
    hidden_size: int
    num_layers: int
    vocab_size: int
    context_length: int
    tied: bool
    vision: VisionFamily | None
    image_refusal: str  # for one without vision
    quantisation: Quantisation | None
    is_gguf: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint, max_model_len: int | None = None) -> Self:
        is_gguf = checkpoint.gguf is not None
        with blaming_header(is_gguf), configs.reading_config(checkpoint.name):
            ClassKeys.check(checkpoint.config)
            architecture = architecture_of(checkpoint.config)
            check_target_keys(checkpoint.config, rope_by_layer_type=architecture.rope_by_layer_type)
            fields = architecture.tidy(checkpoint.config)
            config = configs.parse_config(
                architecture.model_type, fields, rope_by_layer_type=architecture.rope_by_layer_type
            )
            text = config.get_text_config()
            if architecture.for_length:
                text = architecture.for_length(text, max_model_len)
            nested = checkpoint.config.get("text_config") or {}  # where transformers 4 looks for the tie
            survey = Survey()
            stack = architecture.build(text, survey.under(architecture.prefix))
            if getattr(text, "is_causal", None) is False:  # after `build`, which may name the key that it follows from
                raise CheckpointError("is_causal in config.json is false, as in an encoder; use a causal model")
            return cls(
                name=checkpoint.name,
                architecture=architecture,
                config=text,
                outline=survey.outline,
                hidden_size=text.hidden_size,
                num_layers=len(stack.layers),
                vocab_size=text.vocab_size,
                context_length=configs.context_length(text),
                tied=config.tie_word_embeddings or nested.get("tie_word_embeddings") is True,
                vision=architecture.vision(config) if architecture.vision else None,
                image_refusal=checkpoint.gguf.image_refusal if checkpoint.gguf else _ONLY_TEXT,
                quantisation=quantisation(checkpoint.config),
                is_gguf=is_gguf,
            )

    @property
    def embedding_name(self) -> str:
        return f"{self.architecture.prefix}embed_tokens.weight"

    @property
    def rotaries(self) -> list[Rotary]:
        return list(self.outline.rotaries)

    def build(self, load: Loader) -> Stack:
        return self.architecture.build(self.config, load.under(self.architecture.prefix))

    def as_stored(self, names: Container[str]) -> Self:
        """For the checkpoint that has these tensors. Some parts, such as experts, are saved in several forms."""
        if not any(name in names for name in self.outline.asked_for):
            return self
        survey = Survey(names)
        self.build(survey)
        return replace(self, outline=survey.outline)

    def tensor_shapes(self, *, own_head: bool) -> Shapes:
        """The decoder's. A vision tower and an MTP head check their own."""
        table = self.vocab_size, self.hidden_size
        return {self.embedding_name: table} | self.outline.tensors | ({HEAD: table} if own_head else {})

    def check_divisible(self, num_ranks: int) -> None:
        splits = self.outline.splits
        misfit = next((split for split in splits if not split.fits(num_ranks)), None)
        if misfit:
            sizes = range(1, max(split.heads or 1 for split in splits) + 1)
            fitting = [str(size) for size in sizes if all(split.fits(size) for split in splits)]
            raise OptionError(
                f"the {misfit.heads} {misfit.kind} of {self.name} cannot be divided among {num_ranks} ranks; "
                f"use a --tensor-parallel-size of {' or '.join(fitting)}"
            )
