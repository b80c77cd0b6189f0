"""A target's vision tower: checked with the target, but loaded only when the first image comes."""

import hashlib
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import PIL.Image
import torch
from PIL.Image import Image
from torch import nn

from foredraft.checkpoints import configs
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.weights import Weights, require_memory
from foredraft.core.errors import CheckpointError, PromptError
from foredraft.layers.outline import Shapes
from foredraft.ops.formats import Format
from foredraft.ops.protocol import Floats
from foredraft.vision.family import Layout, VisionFamily

_SETTINGS_FILE = "preprocessor_config.json"
_TRIAL_SIZE = (150, 37)
_REMEMBERED_BYTES = 128 << 20  # a conversation sends its images again with every turn


def _uninitialised(family: VisionFamily) -> dict[str, nn.Module]:
    from transformers.initialization import no_init_weights  # slow, and of no use to a model without a tower

    with no_init_weights():
        return family.build()


def tower_shapes(name: str, family: VisionFamily) -> Shapes:
    with configs.reading_config(name), torch.device("meta"):
        modules = _uninitialised(family)
    return {
        prefix + key: tuple(tensor.shape)
        for prefix, module in modules.items()
        for key, tensor in module.state_dict().items()
    }


class VisionTower:
    """Runs in float32, on one image at a time, so that an image's rows do not depend on its neighbours."""

    def __init__(self, checkpoint: Checkpoint, family: VisionFamily, weights: Weights, device: torch.device) -> None:
        self.image_token = family.image_token
        self.marker_token = family.marker_token
        self._checkpoint = checkpoint
        self._family = family
        self._device = device
        self._projector = checkpoint.gguf.projector if checkpoint.gguf else None
        self._weights = self._projector or weights
        self._shapes = tower_shapes(checkpoint.name, family)
        if self._projector:
            self._projector.check(self._shapes)
        else:
            weights.check(self._shapes, unchecked=lambda name: not name.startswith(family.modules))
        self._remembered: dict[tuple[object, ...], Floats] = {}  # the longest unused first
        self._lock = threading.Lock()
        self._proceed: Callable[[], None] = lambda: None  # of the caller that holds the lock

    def lay_out(self, image: Image, placeholder: str, max_rows: int | None) -> Layout:
        """Takes a moment, where `see` can take a minute."""
        return self._prepare(image, placeholder, max_rows)[0]

    def see(self, image: Image, max_rows: int | None, salt: bytes, proceed: Callable[[], None]) -> Floats:
        """The image's states, as `ImageRows` holds them. `proceed` is called before each block, and may raise."""
        key = salt, max_rows, image.size, hashlib.sha256(image.tobytes()).digest()
        known = self._remembered
        with self._lock:
            self._proceed = proceed
            states = known.pop(key) if key in known else self._encode(image, max_rows)
            known[key] = states
            while sum(each.nbytes for each in known.values()) > _REMEMBERED_BYTES:
                del known[next(iter(known))]
        return states

    def _prepare(self, image: Image, placeholder: str, max_rows: int | None) -> tuple[Layout, Any]:
        try:
            return self._family.prepare(self._processor, image, placeholder, max_rows)
        except ValueError as error:
            size = f"{image.width} x {image.height} pixels"
            raise PromptError(f"{self._checkpoint.name} cannot take {size} ({error}); crop it") from error

    def _encode(self, image: Image, max_rows: int | None) -> Floats:
        name = self._checkpoint.name
        layout, pixels = self._prepare(image, "", max_rows)
        try:
            with torch.no_grad():
                states = self._family.encode(self._modules, pixels.to(self._device)).cpu()
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"the vision tower of {name} failed ({error}); check its {_SETTINGS_FILE}, or use a smaller image"
            ) from error
        if len(states) != layout.num_rows or not states.isfinite().all():
            raise CheckpointError(f"the vision tower of {name} or its {_SETTINGS_FILE} is damaged; download it again")
        return states.numpy()

    @cached_property
    def _processor(self) -> Any:
        checkpoint = self._checkpoint
        nested = (checkpoint.read_json("processor_config.json") or {}).get("image_processor")
        settings = self._projector.settings if self._projector else nested or checkpoint.read_json(_SETTINGS_FILE)
        if settings is None:
            raise checkpoint.lacking(
                _SETTINGS_FILE, f"{checkpoint.name} has no {_SETTINGS_FILE}, which images need; copy it from the model"
            )
        try:
            processor = self._family.processor(settings)
            self._family.prepare(processor, PIL.Image.new("RGB", _TRIAL_SIZE), "", None)
        except Exception as error:  # transformers reports a bad field with many kinds of exception
            raise CheckpointError(f"{_SETTINGS_FILE} of {checkpoint.name} is not valid ({error})") from error
        return processor

    @cached_property
    def _modules(self) -> dict[str, nn.Module]:
        require_memory(f"the vision tower of {self._checkpoint.name}", self._shapes, Format.FP32, self._device)
        modules = _uninitialised(self._family)
        tower = weakref.proxy(self)  # a cycle would outlive `LLM.close`
        for prefix, module in modules.items():
            stored = {key: self._weights.numbers(prefix + key) for key in module.state_dict()}
            module.load_state_dict(stored)
            module.to(self._device).eval()
            for block in (block for each in module.modules() if isinstance(each, nn.ModuleList) for block in each):
                block.register_forward_pre_hook(lambda *_: tower._proceed())
        return modules
