"""What llama.cpp's converter makes of a tiny transformers model, and a model for each architecture that it writes."""

import re

import gguf
import torch

from tests.support import dense, gemma, tiny, vision
from tests.support.gguf_files import Contents, vocabulary

_ARCHITECTURES = {  # by model_type, where they differ
    "mistral": "llama",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "qwen3_moe": "qwen3moe",
    "qwen2_5_vl_text": "qwen2vl",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
}
_PAIRED = ("llama", "smollm3", "mistral3", "granite")
_COPIED_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_OWN_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
_OWN_NAMES |= {f"{name}.weight": f"nextn.{name.replace('.', '_')}.weight" for name in _MTP_NAMES.values()}

_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_CONVOLVING = {"layer_types": ["conv", "conv", "full_attention", "conv"], "tie_word_embeddings": True}
_GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 12, "sliding_window": 11}


def _with_expert_bias(model):
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=torch.Generator().manual_seed(0)))
    return model


MODELS = {
    "llama": lambda: tiny.target(**dense.BIASED, head_dim=16, rope_parameters=_LLAMA3),
    "tied llama": lambda: tiny.target(tie_word_embeddings=True, rope_scaling={"rope_type": "linear", "factor": 2.0}),
    "smollm3": lambda: tiny.target("smollm3", **dense.UNPADDED),
    "mistral": lambda: tiny.target("mistral", sliding_window=None),
    "ministral3": lambda: tiny.target("ministral3", **dense.MINISTRAL3),
    "granite": dense.MODELS["granite"],
    "ernie4_5": lambda: tiny.target("ernie4_5", head_dim=16, use_bias=True),
    "olmo2": lambda: tiny.target("olmo2"),
    "olmo3": lambda: tiny.target("olmo3", sliding_window=11, rope_scaling=_YARN | {"rope_theta": 500_000.0}),
    "phi3": dense.MODELS["phi3"],
    "phi3 with longrope": dense.MODELS["phi3 with longrope"],
    "qwen2": lambda: tiny.target("qwen2", rope_parameters=_YARN | {"beta_fast": 8.0, "beta_slow": 2.0}),
    "qwen3": lambda: tiny.target("qwen3", head_dim=32),
    "qwen3_moe": lambda: tiny.target("qwen3_moe", **tiny.EXPERTS, norm_topk_prob=True),
    "qwen2_5_vl": lambda: vision.model("qwen2_5_vl"),
    "qwen3_vl": lambda: vision.model("qwen3_vl"),
    "smolvlm": lambda: vision.model("smolvlm"),
    "qwen3_5": lambda: tiny.target("qwen3_5_text", **tiny.HYBRID),
    "qwen3_5_moe": tiny.hybrid,
    "gemma3": lambda: gemma.text_model("gemma3", query_pre_attn_scalar=16, num_hidden_layers=7, layer_types=None),
    **{f"gemma4 {form}": lambda form=form: gemma.text_model(form) for form in ("dense", "moe", "small", "unified")},
    "gpt_oss": lambda: tiny.target("gpt_oss", **_GPT_OSS),
    "lfm2": lambda: tiny.target("lfm2", **_CONVOLVING, block_multiple_of=20),
    "lfm2_moe": lambda: _with_expert_bias(tiny.target("lfm2_moe", **_CONVOLVING | tiny.EXPERTS, num_dense_layers=1)),
}


def converted(model, mtp_tensors=None):
    """Of a model that takes images, only the text model."""
    config = model.config.get_text_config().to_dict()
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    rope_keys, tensors = _rope(model, config)
    keys = _copied(config, _COPIED_KEYS) | rope_keys | _own_keys(model, architecture, config)
    if mtp_tensors:
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, keys["block_count"])
    for name, tensor in _text_tensors(model, config, mtp_tensors or {}):
        for part_name, part in _parts(architecture, name, _changed(architecture, config, name, tensor)):
            tensors[_stored_name(table, part_name)] = part
    arrays = {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
    return Contents(architecture, vocabulary(), arrays).edited({f".{key}": value for key, value in keys.items()})


def _copied(fields, names):
    return {key: fields[name] for key, own in names.items() for name in own.split() if fields.get(name) is not None}


def _own_keys(model, architecture, config):
    size, kinds = config["head_dim"], config.get("layer_types") or []
    keys = {"attention.key_length": size, "attention.value_length": size}
    if architecture in ("olmo2", "gemma4") and kinds:
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if architecture == "gemma4":
        layers = [model.config.get_text_config().per_layer_config[index] for index in range(len(kinds))]
        keys |= {f"{key}_swa": size for key in keys if key.endswith("length")}
        keys |= dict.fromkeys(["attention.key_length", "attention.value_length"], layers[-1].head_dim)
        keys |= {"attention.head_count_kv": [layer.num_key_value_heads for layer in layers]}
    if architecture.startswith("lfm2"):
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (kind != "conv") for kind in kinds]
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return keys


def _rope(model, config):
    """Its keys, and the tensors that stand for others."""
    ropes = config["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    kind, size, share = rope["rope_type"], config["head_dim"], rope.get("partial_rotary_factor", 1)
    keys = _copied(rope, _ROPE_KEYS)
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = kind
    if kind == "proportional":
        pairs = model.config.get_text_config().per_layer_config[config["num_hidden_layers"] - 1].head_dim // 2
        return keys, {"rope_freqs.weight": torch.where(torch.arange(pairs) < pairs * share, 1, 1e30)}
    keys["rope.dimension_count"] = int(size * share)
    if kind == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        return {"rope.freq_base": rope["rope_theta"]}, {"rope_freqs.weight": unscaled / model.model.rotary_emb.inv_freq}
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        return keys, {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
    return keys, {}


def _text_tensors(model, config, mtp_tensors):
    for name, tensor in model.state_dict().items():
        is_tied = name == "lm_head.weight" and model.config.tie_word_embeddings
        if not (is_tied or re.search(r"visual\.|vision|connector\.|projector\.", name)):
            yield re.sub(r"(language|text)_model\.", "", name), tensor
    for name, tensor in mtp_tensors.items():
        module, _, rest = name.removeprefix("mtp.").partition(".")
        inner = rest.removeprefix("0.") if module == "layers" else f"{_MTP_NAMES[module]}.{rest}"
        yield f"model.layers.{config['num_hidden_layers']}.{inner}", tensor


def _changed(architecture, config, name, tensor):
    if architecture in _PAIRED and (".q_proj." in name or ".k_proj." in name):
        return in_pairs(tensor, config["head_dim"])
    if ".linear_attn." in name:
        return _of_delta_rule(config, name, tensor)
    if architecture in ("gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
        return tensor + 1
    return tensor[:, 0] if name.endswith("conv.conv.weight") else tensor


def in_pairs(rows, head_size):
    half = head_size // 2
    return rows[[row - row % head_size + row % head_size // 2 + row % 2 * half for row in range(len(rows))]]


def _of_delta_rule(config, name, tensor):
    """The value heads take their key heads in turn."""
    heads = config["linear_num_value_heads"]
    group = heads // config["linear_num_key_heads"]

    def tiled(rows):
        by_head = rows.chunk(heads)
        return torch.cat([by_head[head] for head in sorted(range(heads), key=lambda head: head % group)])

    if name.endswith(".norm.weight"):
        return tensor
    if "out_proj" in name:
        return tiled(tensor.T).T
    if "in_proj_qkv" in name or "conv1d" in name:
        start = len(tensor) - heads * config["linear_value_head_dim"]
        return torch.cat([tensor[:start], tiled(tensor[start:])]).squeeze()
    return tiled(-tensor.exp() if name.endswith("A_log") else tensor)


def _parts(architecture, name, tensor):
    """Each matrix of the experts has a tensor of its own, but in Gemma 4."""
    if not (found := re.fullmatch(r"(model\.layers\.\d+\.).*experts\.(\w+)_proj(_bias)?", name)):
        return [(name, tensor)]
    layer, matrix, bias = found.groups()
    is_gpt_oss = architecture == "gpt-oss"
    tensor = tensor.mT if is_gpt_oss and not bias else tensor
    parts = {matrix: tensor}
    if matrix == "gate_up" and architecture != "gemma4":
        gates, ups = (tensor[:, 0::2], tensor[:, 1::2]) if is_gpt_oss else tensor.chunk(2, dim=1)
        parts = {"gate": gates, "up": ups}
    return [(f"{layer}mlp.experts.{each}_proj.{'bias' if bias else 'weight'}", part) for each, part in parts.items()]


def _stored_name(table, name):
    layer, inner = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)", name).groups()
    if inner in _OWN_NAMES:
        return f"blk.{layer}.{_OWN_NAMES[inner]}"
    name = re.sub(r"(sinks|layer_scalar)$", r"\1.weight", name).replace("dt_bias", "dt_proj.bias")
    stored = table.get_name(name.replace("expert_bias", "expert_bias.bias"), try_suffixes=(".weight", ".bias"))
    assert stored, name
    return stored
