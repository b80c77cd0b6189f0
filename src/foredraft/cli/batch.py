"""`generate --out`: a batch job from its flags to its last line."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from PIL.Image import Image

from foredraft.cli import signals, terminal
from foredraft.cli.abilities import AbilityOptions
from foredraft.cli.job_progress import JobProgress
from foredraft.core.config import EngineConfig
from foredraft.core.errors import OptionError, PromptError
from foredraft.core.imports import importing_engine
from foredraft.core.request import SamplingParams
from foredraft.jobs import identity
from foredraft.jobs.output import Output, claimed
from foredraft.jobs.spool import Spool
from foredraft.prompts import Prompt
from foredraft.prompts.rows import PromptFiles, Row

if TYPE_CHECKING:
    from foredraft.engine.core import Engine
    from foredraft.jobs.running import Submit
    from foredraft.tasks.answers import Answer

_TABLES = (".csv", ".tsv")
_UNWRITTEN = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip")


@dataclass(frozen=True)
class BatchCommand:
    files: PromptFiles
    out: Path
    config: EngineConfig
    params: SamplingParams
    abilities: AbilityOptions
    images: Sequence[Image]

    def run(self, *, as_json: bool) -> None:
        self._check_out(as_json=as_json)
        with claimed(self.out) as output, tempfile.TemporaryFile(dir=self.out.parent) as file:
            spool = Spool(self.files.rows(), file)
            self._answer(spool, output)
        failures = f'; {output.num_failed:,} failed, and "error" says why' if output.num_failed else ""
        terminal.note(f"{self.out} has all {spool.count:,} records{failures}")
        if output.num_failed:
            raise typer.Exit(2)

    def _check_out(self, *, as_json: bool) -> None:
        suffix = self.out.suffix.lower()
        if suffix in _UNWRITTEN:
            raise OptionError(f"--out writes no {suffix} files; end the name in .jsonl, .csv or .tsv")
        if suffix in _TABLES and (as_json or self.abilities.logprobs is not None):
            raise OptionError("--json and --logprobs have no place in a table; give --out a .jsonl file")
        if os.path.realpath(self.out) in map(os.path.realpath, self.files.paths):
            raise OptionError(f"{self.out} is the file of prompts; give --out another name")

    def _answer(self, spool: Spool, output: Output) -> None:
        known = self._identity(spool)
        output.check(known)
        first = self._first_usable(spool)
        with terminal.loading():
            with importing_engine(self.config.model):
                from foredraft.engine.loading import load
                from foredraft.engine.opening import keeping_opening
                from foredraft.jobs.layouts import layout_for
                from foredraft.jobs.running import run_job

            engine = load(self.config).engine()
            layout = layout_for(self.out, spool, engine.target.spec.name)
            submit = self._submitter(engine, first)
            output.begin(known | identity.of_engine(engine, self.params))
        with keeping_opening(engine, self.config), signals.deferred() as stop_if_asked:
            progress = JobProgress(spool.count, output.num_done)
            try:
                for errors in run_job(engine, spool, submit, layout, output):
                    progress.add(errors)
                    stop_if_asked()
            except typer.Exit:
                terminal.note(f"stopped after {output.num_done:,} of {spool.count:,}; run the command again to resume")
                raise

    def _identity(self, spool: Spool) -> dict[str, str]:
        suffix, template = self.out.suffix.lower(), self.files.template
        keywords = self.abilities.keywords()
        keywords.pop("prediction", None)  # it changes only the speed
        parts = {
            "the prompts": spool.digest,
            "the format of --out": suffix in _TABLES and suffix,
            "--template": template and template.text,
            "--raw": self.files.raw,
            "--system": self.abilities.system,
            "--image": [[image.size, hashlib.sha256(image.tobytes()).hexdigest()] for image in self.images],
            "--schema, --tools or the like": keywords,
        }
        return identity.digests(parts) | identity.of_config(self.config)

    def _first_usable(self, spool: Spool) -> Row:
        """If there is none, the mistake is the command's, and no job begins."""
        fault = None
        for row in spool:
            try:
                self.files.prompt(row)
            except PromptError as error:
                fault = fault or error
            else:
                return row
        raise PromptError(f"no record can be answered; {fault}")

    def _submitter(self, engine: "Engine", first: Row) -> "Submit":
        from foredraft.server.records import RecordPreparer

        options = self.abilities.options()
        preparers = {raw: RecordPreparer(engine, self.params, raw=raw, options=options) for raw in (False, True)}

        def completed(prompt: Prompt) -> Prompt:
            return self.abilities.with_system(prompt).with_images(self.images)

        def submit(row: Row, seed: int) -> list["Answer"]:
            return preparers[self.files.is_raw(row)].submit(completed(self.files.prompt(row)), seed)

        # A flag that would fail every record is refused here, before anything is written.
        preparers[self.files.is_raw(first)].answering(completed(Prompt.of_text(0, "a")))
        return submit
