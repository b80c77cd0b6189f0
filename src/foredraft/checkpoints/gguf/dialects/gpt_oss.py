"""gpt-oss."""

from collections.abc import Mapping
from typing import ClassVar

from foredraft.checkpoints.gguf import rope
from foredraft.checkpoints.gguf.dialect import Dialect, Fields
from foredraft.checkpoints.gguf.experts import WithExperts
from foredraft.checkpoints.gguf.tensors import GgufEntry

_PERIOD = 2


class GptOss(WithExperts):
    model_type = "gpt_oss"
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Dialect.layer_modules,
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        # Ollama's names:
        "attn_sinks": "self_attn.sinks",
        "attn_out": "self_attn.o_proj",
    }

    def attention_fields(self) -> Fields:
        return super().attention_fields() | self.window_fields(_PERIOD)

    def rope_fields(self) -> Fields:
        """Older files leave out that it is YaRN, and that its ramp ends between two frequencies."""
        self.keys.expect("rope.dimension_count", self.head_size)
        parameters = rope.parameters(self.keys, kind="yarn")
        return {
            "rope_parameters": {"truncate": False} | parameters if parameters["rope_type"] == "yarn" else parameters
        }

    def mlp_fields(self) -> Fields:
        self.keys.ignore("feed_forward_length")
        fields = self.expert_fields(count_key="num_local_experts")
        return {"intermediate_size": fields.pop("moe_intermediate_size"), **fields}

    def gates_and_ups(self, fused: GgufEntry) -> list[GgufEntry]:
        """Only Ollama's converter has left them fused, and so in turns as published."""
        return [fused.rows(slice(start, None, 2)) for start in (0, 1)]


DIALECTS = {"gpt-oss": GptOss, "gptoss": GptOss}
