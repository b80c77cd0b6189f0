"""What a model's shape says about the cost of its passes."""

import math

from foredraft.engine.planning.costs import DENSE, Build
from foredraft.ops.device import HOST
from foredraft.target.decoder import Target

_GPU_ROW = 0.005
_USUAL_CONTEXT = 4096  # tokens, over which the cost of one is averaged, since a window ends it


def weight_bytes_read(target: Target) -> dict[str, float]:
    """By tensor, for one token. Of a table it reads only a row, which is left out."""
    spec = target.spec
    return {
        name: math.prod(sizes) * spec.outline.read_shares.get(name, 1) * target.formats[name].bytes_per_weight
        for name, sizes in spec.tensor_shapes(own_head=True).items()
        if name != spec.embedding_name and name not in spec.outline.tables
    }


def build_of(target: Target) -> Build:
    read = weight_bytes_read(target)
    total = sum(read.values())
    shares = target.spec.outline.read_shares
    return Build(
        row=DENSE.row if target.ops.device == HOST else _GPU_ROW,
        context_token=target.group.size * target.cache_shape.context_bytes(_USUAL_CONTEXT) / _USUAL_CONTEXT / total,
        experts=sum(size for name, size in read.items() if name in shares) / total,
        chosen_share=max(shares.values(), default=1),
    )
