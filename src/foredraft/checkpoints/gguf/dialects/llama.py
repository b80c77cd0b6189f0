"""Llama, and those that are converted like it."""

from foredraft.checkpoints.gguf.dialect import Dialect, Fields

_SMOLLM3_PERIOD = 4


class Llama(Dialect):
    """Mistral's and SmolVLM's text models have this name too."""

    model_type = "llama"
    pairs_rows = True

    def mlp_fields(self) -> Fields:
        if self.keys.optional("expert_count", int):
            raise self.keys.wrong("expert_count", "0, as Mixtral is not supported")
        return super().mlp_fields()


class SmolLM3(Llama):
    model_type = "smollm3"

    def rope_fields(self) -> Fields:
        has_rope = [(layer + 1) % _SMOLLM3_PERIOD != 0 for layer in range(self.num_layers)]
        if "attention.rope_pattern" in self.keys:
            has_rope = self.keys.by_layer("attention.rope_pattern", bool)
        return super().rope_fields() | {"no_rope_layers": list(map(int, has_rope))}


DIALECTS = {"llama": Llama, "smollm3": SmolLM3}
