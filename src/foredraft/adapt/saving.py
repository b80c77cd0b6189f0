"""A drafter's tensors as a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from foredraft.adapt.pieces import Pieces
from foredraft.checkpoints.entries import QUANTISED_MARK
from foredraft.checkpoints.weight_files import WEIGHTS_FILE
from foredraft.core.files import replacing, write_json
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight

_ROWS_AT_ONCE = 4096


def save_drafter(
    folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], format: Format
) -> Pieces[None]:
    """The config goes last: without one, a folder is not a drafter."""
    stored = {}
    for name, tensor in tensors.items():
        stored[name] = (yield from _stored(tensor, format)) if tensor.is_floating_point() else tensor
    with replacing(folder / WEIGHTS_FILE) as temporary:
        save_file(stored, temporary, {"format": "pt"} | (QUANTISED_MARK if format.is_quantised else {}))
    write_json(folder / "config.json", {**config, "dtype": str(format.dtype).removeprefix("torch.")})


def _stored(tensor: Tensor, format: Format) -> Pieces[Tensor]:
    if tensor.ndim != 2 or tensor.shape[1] % format.group_size:
        return Weight.of(tensor).to(format.unquantised).stored()
    parts = []
    for rows in tensor.split(_ROWS_AT_ONCE):
        parts.append(Weight.of(rows).to(format).stored())
        yield
    return torch.cat(parts)
