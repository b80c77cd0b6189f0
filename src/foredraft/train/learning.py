"""Gradient steps by the clock, with a checkpoint to resume from."""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from foredraft.adapt.descent import evaluation, examples, objective
from foredraft.adapt.descent.optimizer import Soap
from foredraft.adapt.descent.parameters import Parameters
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.samples import Sample, load_groups, save_groups
from foredraft.core.errors import TrainingError
from foredraft.train import blending

_log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 60
_WARM_UP_STEPS = 4
_DECAY_SHARE = 0.8  # of the time, at its end, over which the rates fall to zero
_MEASUREMENTS = 8
_MEASURING_SHARE = 0.03  # of the time
_BLENDING_SHARE = 0.04
_LONGEST_BLENDING_SECONDS = 180


@dataclass
class Progress:
    steps: int = 0
    batches: int = 0
    seconds: float = 0.0
    loss: float = 0.0  # a running mean
    measured: list[tuple[float, float]] = field(default_factory=list)  # seconds of learning, and accept length
    finished_in: float = 0.0  # the seconds that the whole run was given, once its learning has ended
    kept_share: float = 1.0  # of the change since the start, in the drafter that is exported


class Learner:
    def __init__(
        self,
        parameters: Parameters,
        recipe: Recipe,
        path: Path,
        blend_with: Path | None = None,
        usual_share: float = 1.0,
    ) -> None:
        """Goes on from the checkpoint at `path`, if there is one. `blend_with` is the start of a run with `--init`."""
        self.parameters = parameters
        self.progress = Progress()
        self.is_blending = False
        self._recipe = recipe
        self._path = path
        self._blend_with = blend_with
        self._usual_share = usual_share
        self._optimizer = Soap(parameters.values, recipe, parameters.ops)
        if path.exists():
            groups, note = load_groups(path)
            self.progress = Progress(**json.loads(note))
            for name, values in parameters.values.items():
                values.detach().copy_(groups["values"][name])
            self._optimizer.state = {name: t.to(parameters.ops.device) for name, t in groups["optimizer"].items()}
            self._optimizer.num_steps = self.progress.steps

    def learn(
        self,
        samples: Sequence[Sample],
        held_out: Sequence[Sample],
        until: float,
        total: float,
        report: Callable[[], None],
        finishes: float = 0.0,
    ) -> None:
        """Both times are seconds of learning, over the whole run. It takes at least one step in all.

        The rates follow the clock, so that a run ends annealed on any machine. A run's last turn `finishes` it, and
        gives the seconds of the whole run there.
        """
        progress = self.progress
        blend_with = self._blend_with if blending.can_compare(held_out) else None
        # A run that resumes with less time than it has spent still has all of that learning to judge.
        wanted = min(_LONGEST_BLENDING_SECONDS, max(total, progress.seconds) * _BLENDING_SHARE)
        blending_seconds = wanted if blend_with else 0
        total -= blending_seconds
        until = min(until, total)
        started = time.monotonic() - progress.seconds
        saved_at = progress.seconds
        step_seconds = 0.0
        while not progress.steps or progress.seconds + step_seconds < until:
            self._step(samples, total)
            step_seconds = time.monotonic() - started - progress.seconds
            interval = total / _MEASUREMENTS
            last_measured = progress.measured[-1][0] if progress.measured else 0
            if held_out and last_measured + interval <= progress.seconds <= total - interval / 2:
                accepted = evaluation.measure(self.parameters, held_out, self.draft_tokens, interval * _MEASURING_SHARE)
                progress.measured.append((round(progress.seconds, 1), round(accepted.accept_length or 1, 3)))
            progress.seconds = time.monotonic() - started
            if progress.seconds >= saved_at + _CHECKPOINT_SECONDS:
                saved_at = self._save()
            report()
        if finishes and blend_with and not progress.finished_in:
            self._save()
            self.is_blending = True
            left = blending_seconds - (time.monotonic() - started - progress.seconds)
            counts = blending.compare_shares(self.parameters, blend_with, held_out, self.draft_tokens, left, report)
            progress.kept_share = blending.best_share(counts, self._usual_share)
            self.is_blending = False
            progress.seconds = time.monotonic() - started
        if finishes:
            if progress.finished_in:
                _log.warning("the added time was too short for a step, so the drafter is as it was; raise --minutes")
            progress.finished_in = finishes
        if finishes or progress.seconds > saved_at:
            self._save()

    def blend(self) -> None:
        """Turn the parameters into those to export. The checkpoint keeps the learned ones, for a longer run."""
        if self._blend_with:
            blending.keep_share(self.parameters, self._blend_with, self.progress.kept_share)

    @property
    def draft_tokens(self) -> int:
        return self._recipe.max_draft_tokens

    def _step(self, samples: Sequence[Sample], total: float) -> None:
        progress = self.progress
        recipe = self._recipe
        losses = list[Tensor]()
        for _ in range(recipe.batches_per_step(total)):
            batch = examples.draw_batch(samples, recipe, self.parameters.window, progress.batches)
            losses.append(objective.add_gradients(self.parameters, batch, recipe, progress.batches))
            progress.batches += 1
        if not math.isfinite(loss := float(sum(losses)) / len(losses)):
            raise TrainingError(f"the loss is {loss} at step {progress.steps + 1}; check the target's weights")
        progress.steps += 1
        progress.finished_in = 0.0  # this and the share were of the weights before this step
        progress.kept_share = self._usual_share
        progress.loss += (loss - progress.loss) / min(progress.steps, 20)
        remaining_share = 1 - progress.seconds / total if 0 < progress.seconds < total else 1
        self._optimizer.step(min(1, progress.steps / _WARM_UP_STEPS, remaining_share / _DECAY_SHARE))

    def _save(self) -> float:
        groups = {"values": self.parameters.values, "optimizer": self._optimizer.state}
        save_groups(self._path, groups, json.dumps(asdict(self.progress)))
        return self.progress.seconds
