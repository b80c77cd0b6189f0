"""A training run from prompts to an exported drafter."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from foredraft.adapt.descent import evaluation, initial
from foredraft.adapt.descent.arithmetic import TrainingOps
from foredraft.adapt.descent.parameters import Parameters, Start
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.fitting import mask_token_for
from foredraft.adapt.reading import Reading, most_stored_tokens
from foredraft.adapt.samples import load_groups, read_note, save_groups
from foredraft.core.config import DRAFTER_KEYWORDS, EngineConfig, lasting
from foredraft.core.errors import InsufficientMemoryError, OptionError
from foredraft.drafters.selection import Selected
from foredraft.drafters.shelf import Shelf
from foredraft.engine.loading import load_target
from foredraft.layers.precision import PRECISIONS
from foredraft.train import blending, budget, calibrating, export
from foredraft.train.ancestor import Ancestor
from foredraft.train.design import Design
from foredraft.train.folder import RunFolder
from foredraft.train.learning import Learner
from foredraft.train.prompt_pool import PromptPool
from foredraft.train.provenance import public_command
from foredraft.train.replies import ReplyWriter
from foredraft.train.speed import measure_speeds
from foredraft.train.turns import Report, Turns


@dataclass(frozen=True)
class Job:
    out: Path
    method: str | None = None  # the recipe's, or that of `init`
    init: str | None = None  # a drafter, or "auto"
    raw: bool = False
    format: str = "z-lab"
    precision: str = "bf16"
    max_disk_bytes: int | None = None
    run_folder: Path | None = None  # beside `out`, if None
    flags: Mapping[str, object] = field(default_factory=dict)  # by name, for the model card
    recipe: Recipe = field(default_factory=Recipe)


class Run:
    def __init__(self, config: EngineConfig, pool: PromptPool, job: Job) -> None:
        """Loads the target and refuses what it can, but writes nothing."""
        self._folder = RunFolder(job.out, job.run_folder)
        self._job = job = replace(job, init=_init(job, self._folder.record))
        self._pool = pool
        self.home = self._folder.home
        self.templating = _templating(config, self._folder.record)
        init = job.init and lasting(job.init, DRAFTER_KEYWORDS)
        options = {"model": lasting(config.model), "init": init, "raw": job.raw, **self.templating}
        self._folder.tie_to_job(pool.digest, options)

        inherited = None if self._folder.start_path.exists() else job.init  # a resumed run has taken all it needs
        templating = {name: value for name, value in self.templating.items() if value}
        named = "none" if inherited in (None, "bundled") else inherited
        loaded, selection = load_target(replace(config, drafter=named, **templating))
        self._folder.tie_to_weights(loaded.target.files)
        self._loaded = budget.sized_for_replies(loaded, job.recipe)

        if inherited == "bundled":
            selection = calibrating.bundled_as_it_is(loaded)
        self._is_to_fit = inherited == "bundled" and not selection
        self._ancestor = self._load_ancestor(selection) if selection else None
        self._design = self._choose_design()
        self._spec = self._design.spec(loaded.target.spec)
        self._config = self._design.config(job.format, loaded.target.spec)

        self._writer = ReplyWriter(self._loaded, self._design.taps, pool, job.recipe, raw=job.raw)
        self.ops = TrainingOps.fastest(loaded.target.ops, budget.learning_device(self._spec, config.backend))
        token_bytes = self._writer.token_bytes
        self._is_fitted = job.init == "bundled" and self._design.is_fitted
        fixed_bytes = budget.fixed_disk_bytes(self._spec) + self._is_fitted * most_stored_tokens(loaded) * token_bytes
        self.disk_bytes = budget.disk_bytes(job.max_disk_bytes, fixed_bytes, token_bytes, self._folder.state)
        self._room = self.disk_bytes - fixed_bytes  # for replies
        self.memory_bytes = budget.memory_bytes(loaded, self._writer.engine, self._spec, token_bytes)

    def train(self, times: budget.Times, report: Report) -> list[str]:
        """Spend what is left of the time, export the drafter, and say how it does."""
        job = self._job
        dtype = PRECISIONS[job.precision]
        with self._folder.claimed():
            self._writer.open(self._folder.state, self._room)
            reading = self._reading
            if self._is_to_fit:
                rows = self._writer.engine.limits.max_rows
                calibrating.read(reading, rows, job.recipe.reading_share * times.work, times.work, report)
            turns = Turns(self._writer, reading, self._room, times, report)
            learner = turns.take(self._learner, self._reply_share(times), has_learner=self._folder.start_path.exists())
            report(1, "Measuring on held-out replies")
            learner.blend()
            record = self._record(learner, times.measuring)
            self._config["foredraft"]["training"] = record
            export.write_drafter(job.out, learner.parameters, self._config, dtype)
            results = _describe(record)
            command = public_command({**job.flags, **self.templating})
            export.write_card(job.out, self._design.method, self._config, dtype, command, results)
            report(1, "Measuring the speed")
            results.append(self._race(times.racing))
            export.write_card(job.out, self._design.method, self._config, dtype, command, results)
            return results

    def remember(self) -> None:
        """Have `--drafter auto` find the exported drafter for this model. It raises `OSError`."""
        Shelf.of(self._loaded.target, self._loaded.tokenizer).remember(self._job.out)

    @cached_property
    def _reading(self) -> Reading:
        """It has no passages unless the run starts from a fit."""
        return Reading(self._loaded, self._design.taps, self._folder.state)

    def _reply_share(self, times: budget.Times) -> float:
        recipe = self._job.recipe
        if not self._design.is_fitted:
            return recipe.reply_share
        weights = self._loaded.target.spec.outline.active_weights
        return recipe.reply_share_for_a_fit(weights, times.work, self._reading.seconds)

    def _load_ancestor(self, selection: list[Selected]) -> Ancestor:
        ancestor = Ancestor.load(selection, self._loaded)
        if ancestor.design.method == "dflash" and self._job.method == "dspark":
            return ancestor.with_head(self._job.recipe, self._loaded.target.spec.vocab_size)
        return ancestor

    def _choose_design(self) -> Design:
        job = self._job
        is_resumed = self._folder.start_path.exists()
        if is_resumed:
            design = Design(**json.loads(read_note(self._folder.start_path)))
        elif self._ancestor:
            design = self._ancestor.design
        elif self._is_to_fit:
            design = calibrating.fitted_design(self._loaded)
        else:
            target = self._loaded.target.spec
            mask_token = mask_token_for(target, self._loaded.tokenizer)
            design = Design.new(job.method or job.recipe.method, target, job.recipe, mask_token)
        if job.method not in (None, design.method):
            holder = job.out if is_resumed else job.init
            raise OptionError(f"{holder} holds a {design.method} drafter, not {job.method}; leave --method out")
        return design

    def _race(self, seconds: float) -> str:
        try:
            speeds = measure_speeds(
                self._loaded, self._job.out, self._writer.questions.encoded(self._pool.held_out), seconds
            )
        except InsufficientMemoryError as error:
            return f"The speed was not measured: {error}."
        if speeds is None:
            return "The speed was not measured, for want of a held-out reply; give more prompts."
        return (
            f"Speedup: {speeds.drafted / speeds.plain:.2f}x, from {speeds.plain:.1f} to {speeds.drafted:.1f} tokens/s, "
            f"on {speeds.num_replies} of the held-out prompts."
        )

    def _learner(self) -> Learner:
        target = self._loaded.target
        path = self._folder.start_path
        if not path.exists():
            self._folder.progress_path.unlink(missing_ok=True)  # it means nothing without its start
            replies = self._writer.learned.samples
            ancestor = self._ancestor
            if self._is_to_fit:
                ancestor = calibrating.fitted_ancestor(self._loaded, self._design, self._reading, replies)
            inherited = (ancestor.tensors, ancestor.token_ids) if ancestor else ({}, None)
            samples = [*replies, *self._reading.store.samples]
            start, values = initial.begin(
                target, self._spec, self._job.recipe, samples, *inherited, is_fitted=self._design.is_fitted
            )
            ids = {"token_ids": start.token_ids, "common_ids": start.common_ids}
            groups = {"bases": start.bases, "scales": start.scales, "ids": ids, "values": values}
            save_groups(path, groups, json.dumps(asdict(self._design)))
            self._ancestor = None
            del ancestor, inherited, start, groups
        groups, _ = load_groups(path)
        start = Start(groups["bases"], groups["scales"], **groups["ids"])
        parameters = Parameters(target, self._spec, self.ops, start, groups["values"])
        recipe = self._job.recipe.for_blocks_of(self._spec.trained_tokens)
        if self._design.is_fitted:
            recipe = recipe.for_a_fit()
        usual_share = blending.USUAL_SHARE_FOR_A_FIT if self._is_fitted else 1.0
        return Learner(parameters, recipe, self._folder.progress_path, path if self._job.init else None, usual_share)

    def _record(self, learner: Learner, seconds: float) -> dict[str, Any]:
        counts = self._writer.counts
        progress = learner.progress
        accepted = evaluation.measure(learner.parameters, self._writer.held_out.samples, learner.draft_tokens, seconds)
        return {
            "minutes": round((self._reading.seconds + counts["seconds"] + progress.seconds) / 60, 1),
            "passages": self._reading.num_read,
            "replies": counts["replies"],
            "reply_tokens": counts["reply_tokens"],
            "steps": progress.steps,
            "kept_share": progress.kept_share,
            "held_out_tokens": accepted.tokens.total(),
            "held_out_draft_tokens": learner.draft_tokens,
            "held_out_accept_length": accepted.accept_length and round(accepted.accept_length, 3),
            "held_out_accept_length_by_context": {f"<{n}": round(each, 3) for n, each in accepted.by_context.items()},
        }


def _init(job: Job, record: Mapping[str, Any]) -> str | None:
    """`auto` is what the run began with; for a new one, the bundled drafter if it is of the method and the format."""
    if job.init != "auto":
        return job.init
    if record:
        return record.get("init")
    return "bundled" if job.method in (None, "dspark") and job.format == "z-lab" else None


def _templating(config: EngineConfig, record: Mapping[str, Any]) -> dict[str, Any]:
    """The chat template's flags: those that are given, or else those with which the run began."""
    given = {
        "reasoning": None if config.reasoning == "auto" else config.reasoning,
        "chat_template_kwargs": dict(config.chat_template_kwargs or {}),
    }
    return {name: value or record.get(name) for name, value in given.items()}


def _describe(record: dict[str, Any]) -> list[str]:
    lines = ["Learned from {reply_tokens:,} tokens of {replies:,} replies, in {steps:,} steps.".format_map(record)]
    if record["passages"]:
        lines.insert(0, f"Fitted the bundled drafter on {record['passages']} passages, and went on from it.")
    if record["kept_share"] < 1:
        lines.append(f"Kept {record['kept_share']:.0%} of the change from the drafter that it went on from.")
    if accepted := record["held_out_accept_length"]:
        bands = record["held_out_accept_length_by_context"].items()
        lines.append(
            f"Held-out accept length at {record['held_out_draft_tokens']} draft tokens: {accepted:.2f} "
            f"(by context length: {', '.join(f'{each:.2f} below {band[1:]}' for band, each in bands)})."
        )
    return lines
