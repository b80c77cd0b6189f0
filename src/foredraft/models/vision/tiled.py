"""SmolVLM's tower: an image is a grid of labelled square tiles, and then one tile of the whole."""

import importlib
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from foredraft.models.configs import Config
from foredraft.models.vision.family import Layout

_FENCE = "<fake_token_around_image>"
_STEMS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


class TiledVision:
    modules = ("model.vision_model.", "model.connector.")

    def __init__(self, config: Config) -> None:
        self._config = config
        self._stem = _STEMS[config.model_type]
        self.image_token: int = config.image_token_id

    def build(self) -> dict[str, nn.Module]:
        kind = self._config.model_type
        source = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        tower = getattr(source, f"{self._stem}VisionTransformer")(self._config.vision_config)
        return dict(zip(self.modules, [tower, getattr(source, f"{self._stem}Connector")(self._config)], strict=True))

    def processor(self, settings: dict[str, Any]) -> Any:
        return getattr(transformers, f"{self._stem}ImageProcessorPil").from_dict(settings)

    def prepare(self, processor: Any, image: Image, placeholder: str) -> tuple[Layout, Any]:
        processed = processor(images=[[image]], return_tensors="pt", return_row_col_info=True)
        tiles, num_rows, num_columns = processed["pixel_values"][0], processed["rows"][0][0], processed["cols"][0][0]
        tile_rows = (tiles.shape[-1] // self._config.vision_config.patch_size // self._config.scale_factor) ** 2
        tile = placeholder * tile_rows
        grid = "".join(
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(num_columns)) + "\n"
            for row in range(num_rows)
        )
        gap = "\n" if grid else ""
        return Layout(f"{grid}{gap}{_FENCE}<global-img>{tile}{_FENCE}", len(tiles) * tile_rows), tiles

    def encode(self, modules: dict[str, nn.Module], pixels: Any) -> Tensor:
        tower, connector = (modules[name] for name in self.modules)
        return torch.cat([connector(tower(pixel_values=tile[None]).last_hidden_state)[0] for tile in pixels])[:, None]
