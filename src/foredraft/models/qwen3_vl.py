"""Qwen3-VL: Qwen3 under M-RoPE, behind a vision tower."""

from functools import partial

from foredraft.checkpoints.configs import MultiAxis
from foredraft.layers.rotary import alternating_axes
from foredraft.models import qwen3
from foredraft.target.architecture import Architecture
from foredraft.vision.qwen import QwenVision

build = partial(qwen3.build, multi_axis=MultiAxis(alternating_axes, (24, 20, 20)))

ARCHITECTURES = [
    Architecture("Qwen3VLForConditionalGeneration", "qwen3_vl", build, "model.language_model.", vision=QwenVision),
    Architecture("Qwen3VLTextModel", "qwen3_vl_text", build),
]
