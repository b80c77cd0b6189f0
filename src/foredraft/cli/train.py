import math
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from foredraft.cli import terminal
from foredraft.cli.options import Raw, TargetOptions
from foredraft.config import check_choice, not_supported_yet
from foredraft.errors import OptionError
from foredraft.prompt_files import read_prompt_files


def train(
    options: TargetOptions,
    out: Annotated[Path | None, Option(help="The drafter's folder: new, empty, or a run to resume.")] = None,
    prompts: Annotated[
        list[Path] | None, Option(help="A file of prompts for the target to answer. Repeatable.")
    ] = None,
    raw: Raw = False,
    minutes: Annotated[float, Option(help="The whole run's time, over all resumptions.")] = 60,
    method: Annotated[str, Option(hidden=True)] = "dflash",
    init: Annotated[str | None, Option(hidden=True)] = None,
    format: Annotated[str, Option(hidden=True)] = "z-lab",
) -> None:
    """Train a DFlash drafter on the target's own replies. The same command resumes an interrupted run."""
    check_choice("method", method, ["dflash"], ["dflash2", "dspark"])
    check_choice("format", format, ["z-lab"], ["speculators"])
    if init is not None:
        raise not_supported_yet("--init", "leave it out to train a new drafter")
    if not (minutes > 0 and math.isfinite(minutes)):
        raise OptionError(f"--minutes must be above 0, not {minutes:g}")
    if not prompts or out is None:
        raise OptionError("train needs --prompts FILE, for the target to answer, and --out DIR, for the drafter")
    config = options.config(drafter="none")
    questions = read_prompt_files(prompts)

    from foredraft.memory import keep_heap
    from foredraft.train.recipe import Recipe
    from foredraft.train.run import Run

    with terminal.holding_warnings():
        run = Run(config, questions, out, Recipe(), raw=raw)
    keep_heap()
    progress = terminal.progress_bar()
    task = progress.add_task("", total=minutes * 60)

    def report(seconds: float, activity: str) -> None:
        if not progress.live.is_started:  # not before, so that a refusal is the only line
            terminal.note(run.disk_note())
            progress.start()
        progress.update(task, completed=seconds, description=activity)

    try:
        record = run.train(minutes * 60, report)
    except KeyboardInterrupt:
        terminal.note("Interrupted. The same command resumes the run.")
        raise
    finally:
        if progress.live.is_started:
            progress.stop()
    terminal.write(f"Learned from {record['reply_tokens']:,} reply tokens in {record['steps']:,} steps.\n")
    if accepted := record["held_out_accept_length"]:
        terminal.write(f"Held-out accept length at {record['held_out_draft_tokens']} draft tokens: {accepted:.2f}\n")
    command = ["foredraft", "bench", "--model", options.model, "--drafter", str(out.absolute())]
    terminal.write(f"The drafter is in {out}. Measure it with:\n  {shlex.join(command)}\n")
