"""A training run from prompts to an exported drafter."""

import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from foredraft.config import EngineConfig
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.formats import DrafterConfig
from foredraft.drafters.selection import AUTO_DRAFT_TOKENS
from foredraft.engine.loading import load
from foredraft.errors import TrainingError
from foredraft.memory import format_bytes
from foredraft.prompt_files import Prompt
from foredraft.train import examples, objective
from foredraft.train.folder import RunFolder
from foredraft.train.initial import initial_parameters
from foredraft.train.learning import Progress, learn
from foredraft.train.recipe import Recipe, drafter_config, taps_for
from foredraft.train.replies import ReplyWriter
from foredraft.train.samples import STORED_DTYPE, SampleStore
from foredraft.train.student import Student

Report = Callable[[float, str], None]
"""Gets the seconds spent so far, and what is being done."""


class Run:
    def __init__(
        self, config: EngineConfig, prompts: Sequence[Prompt], out: Path, recipe: Recipe, *, raw: bool = False
    ) -> None:
        """Loads the target and checks every prompt, but writes nothing."""
        self._folder = RunFolder(out, os.fspath(config.model), prompts, raw=raw)
        self._recipe = recipe
        self._loaded = load(config)
        mixed = list(prompts)
        random.Random(0).shuffle(mixed)
        self._writer = ReplyWriter(
            self._loaded, taps_for(self._loaded.target.spec), mixed, recipe.max_reply_tokens, raw=raw
        )

    def disk_note(self) -> str:
        spec = self._loaded.target.spec
        token_bytes = (len(taps_for(spec)) + 1) * spec.stack.hidden_size * STORED_DTYPE.itemsize
        num_tokens = sum(len(prompt.tokens) + self._recipe.max_reply_tokens for prompt in self._writer.prompts)
        return (
            f"The target's states take {format_bytes(token_bytes)} a token in {self._folder.state}: "
            f"at most {format_bytes(token_bytes * num_tokens)}, if there is time for every prompt."
        )

    def train(self, seconds: float, report: Report) -> dict[str, Any]:
        """Spend what is left of `seconds`, export the drafter, and return the record that its config carries."""
        folder, recipe, target = self._folder, self._recipe, self._loaded.target
        with folder.claimed():
            store = SampleStore(folder.state)
            progress = Progress.load(folder.progress_path) if folder.progress_path.exists() else None
            self._writer.write(store, recipe.reply_share * seconds, lambda t, n: report(t, f"Writing replies: {n}"))
            samples, held_out = examples.split(store.samples)
            if not samples:
                raise TrainingError("the target wrote no reply to learn from; raise --minutes")

            token_ids = examples.commonest_tokens(samples, target.spec.vocab_size, recipe.max_draft_vocab_size)
            config = drafter_config(target.spec, recipe, self._mask_token(), len(token_ids))
            spec = DFlashSpec.read(DrafterConfig.recognise(str(folder.out), config), target.spec)
            progress = progress or Progress(*initial_parameters(target, spec, samples), optimizer={})
            student = Student(target, spec, token_ids, progress.parameters, progress.scales)

            def report_step(now: Progress, loss: float) -> None:
                report(store.seconds + now.seconds, f"Learning: step {now.num_steps}, loss {loss:.2f}")

            budget = seconds - store.seconds
            progress = learn(student, samples, recipe, progress, budget, folder.progress_path, report_step)
            report(seconds, "Measuring on held-out replies")
            accepted = objective.accept_length(student, held_out, AUTO_DRAFT_TOKENS) if held_out else None
            record = {
                "replies": len(samples),
                "reply_tokens": sum(sample.num_reply_tokens for sample in samples),
                "steps": progress.num_steps,
                "held_out_replies": len(held_out),
                "held_out_draft_tokens": AUTO_DRAFT_TOKENS,
                "held_out_accept_length": accepted and round(accepted, 3),
            }
            config["foredraft"]["training"] = record
            folder.export(student, config)
            return record

    def _mask_token(self) -> int:
        """A special token that neither ends a reply nor shows in the chat template."""
        tokenizer, vocab_size = self._loaded.tokenizer, self._loaded.target.spec.vocab_size
        unused = set(tokenizer.special_tokens.values()) - tokenizer.end_tokens - set(self._writer.prompts[0].tokens)
        return max((token for token in unused if token < vocab_size), default=vocab_size - 1)
