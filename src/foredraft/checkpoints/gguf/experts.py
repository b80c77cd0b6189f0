"""What the dialects with a mixture of experts share."""

from collections.abc import Mapping
from typing import ClassVar

from foredraft.checkpoints.gguf.dialect import Dialect, Fields, Named, Place
from foredraft.checkpoints.gguf.tensors import GgufEntry

_MOST_EXPERTS = 1 << 12
_FUSED = ("ffn_gate_exps", "ffn_up_exps")


class WithExperts(Dialect):
    """A file stacks each matrix of all experts. They are taken apart, since gates and ups may differ in type."""

    experts_module: ClassVar[str] = "mlp.experts"
    expert_modules: ClassVar[Mapping[str, str]] = {
        "ffn_gate_exps": "gate_proj",
        "ffn_up_exps": "up_proj",
        "ffn_down_exps": "down_proj",
    }

    @property
    def num_experts(self) -> int:
        return self.keys.size("expert_count", most=_MOST_EXPERTS)

    def expert_fields(self, count_key: str = "num_experts", chosen_key: str = "num_experts_per_tok") -> Fields:
        for layer in range(self.num_layers):  # before an outline is made of as many experts as the keys claim
            if not self.has(f"blk.{layer}.attn_norm.weight"):
                raise self.keys.wrong("block_count", f"{layer}, the number of layers that it holds")
        return {
            count_key: self.num_experts,
            chosen_key: self.keys.size("expert_used_count"),
            "moe_intermediate_size": self.inner_size("ffn_down_exps", "expert_feed_forward_length"),
        }

    def restored(self, entry: GgufEntry, place: Place) -> Named:
        is_fused = place.module == "ffn_gate_up_exps"
        if place.layer is None or not (is_fused or place.module in self.expert_modules):
            yield from super().restored(entry, place)
            return
        if entry.shape[0] != self.num_experts or len(entry.shape) != (2 if place.suffix == ".bias" else 3):
            raise entry.misshapen(f"a stack of {self.num_experts}, one for each expert")
        for number in range(self.num_experts):
            own = entry.item(number)
            parts = zip(_FUSED, self.gates_and_ups(own), strict=True) if is_fused else [(place.module, own)]
            for module, part in parts:
                name = f"{self.experts_module}.{number}.{self.expert_modules[module]}{place.suffix}"
                yield self.layer_prefix(place.layer) + name, part

    def gates_and_ups(self, fused: GgufEntry) -> list[GgufEntry]:
        return fused.parts(fused.shape[0] // 2, fused.shape[0] // 2)
