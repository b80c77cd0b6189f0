"""The drafter in training: its parameters, and its logits for a step's examples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foredraft.drafters.dflash.network import DFlashBlocks, DFlashContext
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.models.target import Target
from foredraft.ops.protocol import Ops
from foredraft.ops.reference import TorchOps
from foredraft.train.blocks import BlockAttention
from foredraft.train.examples import Example


class _Product(torch.autograd.Function):
    """inputs @ weight.T, forward and backward on a backend's own matrix product."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, ops: Ops) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.ops = ops
        return ops.matmul(inputs, weight.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = context.saved_tensors
        for_inputs = context.ops.matmul(gradient, weight) if context.needs_input_grad[0] else None
        for_weight = context.ops.matmul(gradient.T, inputs) if context.needs_input_grad[1] else None
        return for_inputs, for_weight, None


class Student:
    """A checkpoint's tensor is a parameter times its fixed scale, so that one learning rate suits all matrices."""

    def __init__(
        self,
        target: Target,
        spec: DFlashSpec,
        token_ids: Tensor,
        parameters: dict[str, Tensor],
        scales: dict[str, Tensor],
    ) -> None:
        self.spec = spec
        self.token_ids = token_ids  # [draft vocabulary]
        self.parameters = {name: tensor.requires_grad_() for name, tensor in parameters.items()}
        self.scales = scales
        self.ops = target.ops
        self.head = target.head.rows(token_ids.tolist())
        self._embedding = target.embedding

    def tensors(self) -> dict[str, Tensor]:
        return {name: p * self.scales[name] if name in self.scales else p for name, p in self.parameters.items()}

    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        product: Tensor = _Product.apply(inputs, weight, self.ops)  # type: ignore[no-untyped-call]
        return product

    def hidden(self, examples: Sequence[Example]) -> Tensor:
        """The normed output for each drafted token: by example, then by anchor, then by draft position."""
        parts = TorchOps(self.multiply), self.spec, self.tensors().__getitem__, torch.float32
        features = torch.cat(
            [example.sample.states[: example.context_length, : self.spec.feature_size] for example in examples]
        )
        attention = BlockAttention(self.spec, examples, DFlashContext(*parts)(features.float()))
        hidden = DFlashBlocks(*parts)(
            torch.cat([self._embed(example) for example in examples]) * self.spec.embedding_scale, attention
        )
        return torch.cat(
            [
                rows.unflatten(0, (len(example.anchors), -1))[:, -example.draft_tokens :].flatten(0, 1)
                for example, rows in zip(examples, hidden.split(attention.row_counts), strict=True)
            ]
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.multiply(hidden, self.head)

    def _embed(self, example: Example) -> Tensor:
        num_rows = self.spec.block_rows(example.draft_tokens)
        blocks = self._embedding.rows([self.spec.mask_token]).repeat(len(example.anchors), num_rows, 1)
        blocks[:, 0] = self._embedding.rows(example.sample.tokens[example.anchors].tolist())
        return blocks.flatten(0, 1)
