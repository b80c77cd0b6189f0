"""What llama.cpp's converter makes of a tiny transformers model."""

import gguf

from tests.support.gguf_files import Contents, vocabulary

_PAIRED = ("llama", "smollm3")


def converted(model):
    config = model.config
    architecture = config.model_type
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys = {
        ".block_count": config.num_hidden_layers,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".feed_forward_length": config.intermediate_size,
        ".attention.head_count": config.num_attention_heads,
        ".attention.head_count_kv": config.num_key_value_heads,
        ".attention.key_length": head_size,
        ".attention.value_length": head_size,
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if architecture in _PAIRED and (".q_proj." in name or ".k_proj." in name):
            tensor = in_pairs(tensor, head_size)
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor.float().numpy()
    return Contents(architecture, vocabulary(), tensors).edited(keys)


def in_pairs(rows, head_size):
    half = head_size // 2
    return rows[[row - row % head_size + row % head_size // 2 + row % 2 * half for row in range(len(rows))]]
