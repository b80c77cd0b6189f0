"""Adam, run for each matrix in the eigenbasis of its gradient's input covariance.

This is one-sided SOAP (Vyas and others, arXiv 2409.11321). A short run has few steps, and a target's features have
a few directions that dwarf the rest; the rotation lets the others learn as fast.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from foredraft.adapt.descent.arithmetic import TrainingOps
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.pieces import Pieces, finished

_MOMENTUM = 0.9
_VARIANCE_DECAY = 0.97
_COVARIANCE_DECAY = 0.92
_COVARIANCE_EVERY = 3  # steps
_BASIS_EVERY = 24
_EARLY_BASIS_STEPS = (3, 6, 12)  # while the gradients still change fast
_MAX_GRADIENT_NORM = 1.0
_WIDEST_BASIS = 4096
_WIDEST_EXACT_BASIS = 2048  # beyond it the first eigenvectors would take minutes, and power iteration finds them


class Soap:
    def __init__(self, parameters: dict[str, Tensor], recipe: Recipe, ops: TrainingOps, widest: int = 0) -> None:
        """With `widest`, no basis is wider, which bounds the time that a piece takes."""
        self.state: dict[str, Tensor] = {}
        self.num_steps = 0
        self._parameters = parameters
        self._recipe = recipe
        self._ops = ops
        self._widest = widest

    def step(self, rate_share: float) -> None:
        """Apply the gradients at this share of the recipe's rates, and clear them."""
        finished(self.step_in_pieces(rate_share))

    @torch.no_grad()
    def step_in_pieces(self, rate_share: float) -> Pieces[None]:
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM)
        self.num_steps += 1
        for key, values, gradient in self._blocks():
            yield
            if values.ndim != 2 or ".own" in key:
                rate = self._recipe.table_rate if ".own" in key else self._recipe.vector_rate
                values.sub_(self._adam(key, gradient), alpha=rate_share * rate)
                continue
            gradient = gradient.to(self._ops.dtype)
            rate, basis = rate_share * self._recipe.matrix_rate, self._basis(key, gradient).to(self._ops.dtype)
            update = self._matmul(self._adam(key, self._matmul(gradient, basis)), basis.T)
            values.mul_(1 - rate * self._recipe.weight_decay).sub_(update, alpha=rate)
        for parameter in self._parameters.values():
            parameter.grad = None

    def _matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return self._ops.matmul(left, right).float()

    def _blocks(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The feature projection is split by tap, and any wide matrix evenly: one basis would cost too much."""
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None, f"{name} took no part in the loss"
            widest = self._widest or (len(parameter) if name == "fc.weight" else _WIDEST_BASIS)
            count = -(-parameter.shape[-1] // widest)
            for index, block in enumerate(
                zip(parameter.chunk(count, -1), parameter.grad.chunk(count, -1), strict=True)
            ):
                yield f"{name}.{index}", *block

    def _adam(self, key: str, gradient: Tensor) -> Tensor:
        if self.num_steps == 1:
            self.state[f"{key}.mean"], self.state[f"{key}.variance"] = (
                torch.zeros_like(gradient),
                torch.zeros_like(gradient),
            )
        mean = self.state[f"{key}.mean"].lerp_(gradient, 1 - _MOMENTUM)
        variance = (
            self.state[f"{key}.variance"].mul_(_VARIANCE_DECAY).addcmul_(gradient, gradient, value=1 - _VARIANCE_DECAY)
        )
        unbiasing = (1 - _VARIANCE_DECAY**self.num_steps) ** 0.5 / (1 - _MOMENTUM**self.num_steps)
        return variance.sqrt().add_(1e-12).reciprocal_().mul_(mean).mul_(unbiasing)

    def _basis(self, key: str, gradient: Tensor) -> Tensor:
        state, step, early = self.state, self.num_steps, self.num_steps <= _EARLY_BASIS_STEPS[1]
        if step == 1:
            covariance = state[f"{key}.covariance"] = self._matmul(gradient.T, gradient)
            if len(covariance) <= _WIDEST_EXACT_BASIS:
                state[f"{key}.basis"] = torch.linalg.eigh(covariance.double())[1].float().flip(1)
            else:
                state[f"{key}.basis"] = torch.linalg.qr(covariance)[0].contiguous()
        elif early or step % _COVARIANCE_EVERY == 0:
            state[f"{key}.covariance"].lerp_(
                self._matmul(gradient.T, gradient), 0.5 if early else 1 - _COVARIANCE_DECAY
            )
        if step in _EARLY_BASIS_STEPS or step % _BASIS_EVERY == 0:
            self._refine_basis(key)
        return state[f"{key}.basis"]

    def _refine_basis(self, key: str) -> None:
        """One round of power iteration, which moves each direction little enough for its variance to carry over."""
        state, old = self.state, self.state[f"{key}.basis"]
        stretched = self._matmul(state[f"{key}.covariance"], old)
        order = (stretched * old).sum(0).argsort(descending=True)
        new = state[f"{key}.basis"] = torch.linalg.qr(stretched[:, order])[0].contiguous()
        state[f"{key}.variance"] = state[f"{key}.variance"][:, order]
        state[f"{key}.mean"] = self._matmul(self._matmul(state[f"{key}.mean"], old.T), new)
