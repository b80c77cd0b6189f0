"""The DFlash layers, for serving and for training. Where the keys and values live is the caller's business."""

import torch
from torch import Tensor

from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.layers.attention import Attention
from foredraft.layers.stack import QKV, LayerLoader, Stack, TensorSource
from foredraft.ops.protocol import Norm, Ops


class DFlashNetwork:
    def __init__(self, ops: Ops, spec: DFlashSpec, tensors: TensorSource, dtype: torch.dtype) -> None:
        self._ops = ops
        self._spec = spec
        self._fuse = ops.linear([tensors("fc.weight")], dtype)
        self._context_norm = Norm(tensors("hidden_norm.weight"), spec.stack.epsilon)
        self._stack = Stack(ops, spec.stack, tensors, "", dtype)
        # The block's key and value weights, but without the layer's input norm.
        self._context_projections = [
            LayerLoader(ops, spec.stack, tensors, f"layers.{i}.", dtype).linear(QKV[1:])
            for i in range(spec.stack.num_layers)
        ]
        self.head_norms = [layer.head_norms for layer in self._stack.layers]

    def context(self, features: Tensor) -> list[Tensor]:
        """Each layer's [keys; values] for rows of the target's features, before head norm and rotation."""
        fused = self._ops.norm(self._fuse(features), self._context_norm)
        return [project(fused) for project in self._context_projections]

    def block(self, embeddings: Tensor, attention: Attention) -> Tensor:
        """The normed output for rows of anchors and masks."""
        return self._stack(embeddings * self._spec.embedding_scale, attention)[0]

    def finish_logits(self, head_output: Tensor) -> Tensor:
        scale, cap = self._spec.logit_scale, self._spec.logit_cap
        logits = head_output if scale == 1 else head_output * scale
        return logits if cap is None else cap * torch.tanh(logits / cap)
