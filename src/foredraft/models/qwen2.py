"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and optional sliding windows."""

from foredraft.layers.shapes import QKV, Mask, StackShape
from foredraft.models.architecture import Architecture
from foredraft.models.configs import Config, stack_shape, windows


def describe(config: Config) -> StackShape:
    return stack_shape(config, [Mask(window=window) for window in windows(config)], biased=QKV)


ARCHITECTURES = [Architecture("Qwen2ForCausalLM", "qwen2", describe)]
