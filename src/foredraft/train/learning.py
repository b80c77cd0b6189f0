"""The second phase: gradient steps until the time is spent, with a checkpoint to resume from."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from foredraft.errors import TrainingError
from foredraft.files import replacing
from foredraft.train import examples, objective
from foredraft.train.optimizer import Soap
from foredraft.train.recipe import Recipe
from foredraft.train.samples import Sample, read_run_file
from foredraft.train.student import Student

_CHECKPOINT_SECONDS = 120
_WARM_UP_STEPS = 4
_DECAY_SHARE = 0.8  # of the time, at its end, over which the rates fall to zero


@dataclass(frozen=True)
class Progress:
    """Where learning stands. All of it is saved."""

    parameters: dict[str, Tensor]
    scales: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    num_steps: int = 0
    seconds: float = 0.0

    @classmethod
    def load(cls, path: Path) -> "Progress":
        tensors, metadata = read_run_file(path)
        groups: dict[str, dict[str, Tensor]] = {"parameters": {}, "scales": {}, "optimizer": {}}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor.clone()
        return cls(**groups, num_steps=int(metadata["steps"]), seconds=float(metadata["seconds"]))

    def save(self, path: Path) -> None:
        groups = {"parameters": self.parameters, "scales": self.scales, "optimizer": self.optimizer}
        tensors = {f"{group}/{name}": t.detach().contiguous() for group in groups for name, t in groups[group].items()}
        with replacing(path) as temporary:
            save_file(tensors, temporary, {"steps": str(self.num_steps), "seconds": str(self.seconds)})


def learn(
    student: Student,
    samples: Sequence[Sample],
    recipe: Recipe,
    progress: Progress,
    seconds: float,
    path: Path,
    report: Callable[[Progress, float], None],
) -> Progress:
    """Go on from `progress`, for at least one step in all, until `seconds` are spent. `report` gets each loss.

    The rates follow the clock, so that a run ends annealed on any machine.
    """
    optimizer = Soap(student.parameters, recipe, student.ops.matmul)
    optimizer.state, optimizer.num_steps = progress.optimizer, progress.num_steps
    started, saved = time.monotonic() - progress.seconds, progress
    for step in itertools.islice(examples.steps(samples, recipe), progress.num_steps, None):
        if progress.num_steps and progress.seconds >= seconds:
            break
        loss = objective.loss(student, step, recipe)
        if not torch.isfinite(loss):
            raise TrainingError(
                f"the loss is {loss.item()} at step {progress.num_steps + 1}; check the target's weights"
            )
        loss.backward()
        remaining_share = 1 - progress.seconds / seconds if progress.num_steps else 1
        optimizer.step(min(1, (progress.num_steps + 1) / _WARM_UP_STEPS, remaining_share / _DECAY_SHARE))
        elapsed = time.monotonic() - started
        progress = Progress(student.parameters, student.scales, optimizer.state, optimizer.num_steps, elapsed)
        if elapsed >= min(seconds, saved.seconds + _CHECKPOINT_SECONDS):
            progress.save(path)
            saved = progress
        report(progress, loss.item())
    return progress
