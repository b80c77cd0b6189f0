"""A target's vision tower: checked with the target, but loaded only when the first image comes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import nn
from transformers.initialization import no_init_weights

from foredraft.errors import CheckpointError, PromptError
from foredraft.layers.shapes import Shapes
from foredraft.models import configs
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.vision.family import Layout, VisionFamily
from foredraft.models.weights import Weights, require_memory

_SETTINGS_FILE = "preprocessor_config.json"
_REMEMBERED_BYTES = 128 << 20  # a conversation sends its images again with every turn


@dataclass(frozen=True)
class Seen:
    layout: Layout
    states: NDArray[np.float32]  # as in `ImageRows`


def tower_shapes(name: str, family: VisionFamily) -> Shapes:
    with configs.reading_config(name), torch.device("meta"), no_init_weights():
        modules = family.build()
    return {
        prefix + key: tuple(tensor.shape)
        for prefix, module in modules.items()
        for key, tensor in module.state_dict().items()
    }


class VisionTower:
    """Runs in float32, on one image at a time, so that an image's rows do not depend on its neighbours."""

    def __init__(self, checkpoint: Checkpoint, family: VisionFamily, weights: Weights) -> None:
        self.image_token = family.image_token
        self._checkpoint = checkpoint
        self._family = family
        self._weights = weights
        self._shapes = tower_shapes(checkpoint.name, family)
        weights.check(self._shapes, unchecked=lambda name: not name.startswith(family.modules))
        self._remembered: dict[tuple[tuple[int, int], bytes], Seen] = {}  # the longest unused first

    def see(self, image: Image, placeholder: str, check_rows: Callable[[int], None]) -> Seen:
        """`check_rows` may refuse the image's size before the tower spends any time on it."""
        key = image.size, hashlib.sha256(image.tobytes()).digest()
        seen = self._remembered.pop(key) if key in self._remembered else self._encode(image, placeholder, check_rows)
        self._remembered[key] = seen
        while sum(each.states.nbytes for each in self._remembered.values()) > _REMEMBERED_BYTES:
            del self._remembered[next(iter(self._remembered))]
        return seen

    def _encode(self, image: Image, placeholder: str, check_rows: Callable[[int], None]) -> Seen:
        name = self._checkpoint.name
        try:
            layout, pixels = self._family.prepare(self._processor, image, placeholder)
        except ValueError as error:
            raise PromptError(f"{name} cannot take {image.width} x {image.height} pixels ({error}); crop it") from error
        check_rows(layout.num_rows)
        try:
            with torch.no_grad():
                states = self._family.encode(self._modules, pixels)
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"the vision tower of {name} failed ({error}); check its {_SETTINGS_FILE}, or use a smaller image"
            ) from error
        if len(states) != layout.num_rows or not states.isfinite().all():
            raise CheckpointError(f"the vision tower of {name} or its {_SETTINGS_FILE} is damaged; download it again")
        return Seen(layout, states.numpy())

    @cached_property
    def _processor(self) -> Any:
        checkpoint = self._checkpoint
        nested = (checkpoint.read_json("processor_config.json") or {}).get("image_processor")
        if (settings := nested or checkpoint.read_json(_SETTINGS_FILE)) is None:
            raise checkpoint.lacking(
                _SETTINGS_FILE, f"{checkpoint.name} has no {_SETTINGS_FILE}, which images need; copy it from the model"
            )
        try:
            return self._family.processor(settings)
        except Exception as error:  # transformers reports a bad field with many kinds of exception
            raise CheckpointError(f"{_SETTINGS_FILE} of {checkpoint.name} is not valid ({error})") from error

    @cached_property
    def _modules(self) -> dict[str, nn.Module]:
        require_memory(f"the vision tower of {self._checkpoint.name}", self._shapes, torch.float32)
        with no_init_weights():
            modules = self._family.build()
        for prefix, module in modules.items():
            module.load_state_dict({key: self._weights.read(prefix + key) for key in module.state_dict()})
            module.eval()
        return modules
