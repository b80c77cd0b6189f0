"""What a target's config says about it, known before any weight is downloaded."""

from dataclasses import dataclass

from foredraft.errors import CheckpointError
from foredraft.layers.rotary import Rotary
from foredraft.layers.stack import Shapes, StackShape
from foredraft.models import configs, ernie4_5, llama, qwen2, qwen3
from foredraft.models.checkpoint import Checkpoint

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

ARCHITECTURES = {
    "LlamaForCausalLM": ("llama", llama.describe),
    "Qwen2ForCausalLM": ("qwen2", qwen2.describe),
    "Qwen3ForCausalLM": ("qwen3", qwen3.describe),
    "Ernie4_5ForCausalLM": ("ernie4_5", ernie4_5.describe),
}


@dataclass(frozen=True)
class TargetSpec:
    name: str
    stack: StackShape
    rotary: Rotary
    vocab_size: int
    context_length: int
    tied: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "TargetSpec":
        with configs.reading_config(checkpoint.name):
            model_type, describe = ARCHITECTURES[_architecture(checkpoint)]
            config = configs.parse_config(model_type, checkpoint.config)
            stack = describe(config)
            rotary, length = configs.rotary(config, stack.head_size), configs.context_length(config)
            return cls(checkpoint.name, stack, rotary, config.vocab_size, length, config.tie_word_embeddings)

    def tensor_shapes(self, *, own_head: bool) -> Shapes:
        table = (self.vocab_size, self.stack.hidden_size)
        return {EMBEDDING: table} | self.stack.tensor_shapes("model.") | ({HEAD: table} if own_head else {})


def _architecture(checkpoint: Checkpoint) -> str:
    declared_type = checkpoint.config.get("model_type")
    declared = checkpoint.config.get("architectures") or []
    for name, (model_type, _) in ARCHITECTURES.items():
        if declared_type == model_type and (not declared or name in declared):
            return name
    raise CheckpointError(
        f"the architecture {declared[0] if declared else 'unnamed'} (model_type {declared_type}) is not supported; "
        f"use one of {', '.join(ARCHITECTURES)}"
    )
