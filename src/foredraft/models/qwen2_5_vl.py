"""Qwen2.5-VL: Qwen2 under M-RoPE, behind a vision tower."""

from functools import partial

from foredraft.checkpoints.configs import MultiAxis
from foredraft.layers.rotary import sectioned_axes
from foredraft.models import qwen2
from foredraft.target.architecture import Architecture
from foredraft.vision.qwen import QwenVision

build = partial(qwen2.build, multi_axis=MultiAxis(sectioned_axes, (16, 24, 24)))

ARCHITECTURES = [
    Architecture(
        "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", build, vision=partial(QwenVision, prefix="visual.")
    ),
    Architecture("Qwen2_5_VLTextModel", "qwen2_5_vl_text", build),
]
