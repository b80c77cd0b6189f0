"""gpt-oss: attention with sinks, every other layer sliding, and biased experts behind a clamped gate."""

from torch import Tensor

from foredraft.checkpoints import configs
from foredraft.checkpoints.configs import Config
from foredraft.layers.attention import Attend
from foredraft.layers.experts import Mixture, unstacked
from foredraft.layers.loader import Loader
from foredraft.layers.matrices import Matrix
from foredraft.layers.mlp import mlp_matrices
from foredraft.layers.outline import Mask
from foredraft.layers.ranked import Branch
from foredraft.layers.stack import Context, Stack
from foredraft.ops.protocol import Gate, Norm
from foredraft.target.architecture import Architecture


class Layer:
    def __init__(self, config: Config, load: Loader, window: int | None) -> None:
        heads = configs.heads(config)
        attention = load.at("self_attn")
        self.qkv = load.linear(
            *heads.projections(attention, biased=config.attention_bias),
            norm=load.norm("input_layernorm", config.hidden_size, config.rms_norm_eps),
        )
        sinks = attention.numbers("sinks", heads.count)
        self.attend = Attend(load, heads, configs.rotary(config, heads.size), Mask(window=window), sinks=sinks)
        self.output = load.output(heads.output(attention, biased=config.attention_bias))
        mlp_norm = load.norm("post_attention_layernorm", config.hidden_size, config.rms_norm_eps)
        self.mlp = _mixture(config, load.at("mlp"), mlp_norm)

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        attended = context.attention(self.attend, self.qkv(hidden))
        hidden = self.output.add_to(hidden, attended)
        return self.mlp.add_to(hidden, hidden)


def _expert_matrices(load: Loader, count: int, hidden_size: int, size: int) -> list[list[Matrix]]:
    """They are published in two tensors, with gates and ups in turns, and may be saved as three for each expert."""
    if load.has("0.gate_proj.weight"):
        return [mlp_matrices(load.at(str(expert)), hidden_size, size, biased=True) for expert in range(count)]
    alternating = load.stacked("gate_up_proj", count, 2 * size, hidden_size, bias="gate_up_proj_bias", transposed=True)
    down = load.stacked("down_proj", count, hidden_size, size, bias="down_proj_bias", transposed=True)
    return unstacked([alternating.take(slice(0, None, 2)), alternating.take(slice(1, None, 2)), down])


def _mixture(config: Config, load: Loader, norm: Norm) -> Branch:
    """A softmax over the chosen experts' scores is the softmax over all, renormalised."""
    hidden_size = config.hidden_size
    size = config.intermediate_size
    routing = configs.routing(config, renormalised=True, keys=("num_local_experts", "num_experts_per_tok"))
    count = routing.num_experts
    router = load.matrix("router", count, hidden_size, biased=True, exact=True)

    experts = _expert_matrices(load.at("experts"), count, hidden_size, size)
    slope = getattr(config, "swiglu_alpha", 1.702)  # older versions of transformers have no key for either
    limit = getattr(config, "swiglu_limit", 7.0)
    gate = Gate("clamped", float(slope), float(limit))
    return load.summed(Mixture(load, router, experts, routing, gate, norm))


def build(config: Config, load: Loader) -> Stack:
    layers = [Layer(config, load.at(f"layers.{index}"), window) for index, window in enumerate(configs.windows(config))]
    return Stack(layers, load.norm("norm", config.hidden_size, config.rms_norm_eps))


ARCHITECTURES = [Architecture("GptOssForCausalLM", "gpt_oss", build)]
