import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from foredraft.cli import terminal
from foredraft.cli.options import EngineOptions
from foredraft.config import EngineConfig
from foredraft.errors import DrafterMismatchError, OptionError, TensorError

if TYPE_CHECKING:
    from foredraft.doctor.examination import Diagnosis


def doctor(
    options: EngineOptions, as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Check a target and its drafter for silent loss of acceptance. Exits with 1 if it names a fault."""
    config = options.config()
    if len(config.drafter_names) > 1:
        raise OptionError("doctor checks one drafter at a time; name one")
    if config.drafter_names == ["none"]:
        raise OptionError("there is nothing to check with --drafter none; name a drafter")
    if config.verify != "coupled":
        raise OptionError("doctor measures greedy decoding, where --verify makes no difference; leave it out")
    diagnosis = _diagnose(config)
    if as_json:
        terminal.write(json.dumps({"healthy": diagnosis.fault is None} | asdict(diagnosis)) + "\n")
    else:
        _show(diagnosis)
    if diagnosis.fault:
        raise typer.Exit(1)


def _diagnose(config: EngineConfig) -> "Diagnosis":
    with terminal.loading():
        from foredraft.cli import display
        from foredraft.doctor.examination import Diagnosis, examine
        from foredraft.engine.loading import load_target

    loaded = selected = None
    try:
        with terminal.loading():
            loaded, (selected, *_) = load_target(config, or_lookup=False)
            loaded = loaded.with_drafters([selected])
    except (DrafterMismatchError, TensorError) as error:
        if loaded is None and isinstance(error, TensorError):
            raise  # the target's own
        (given,) = config.drafter_names
        name = selected.name if selected else "bundled" if given == "auto" else given
        return Diagnosis(model=os.fspath(config.model), drafter=os.fspath(name), fault=str(error))
    with display.progress_bar() as progress:
        task = progress.add_task("Measuring", total=1)
        return examine(loaded, selected, lambda share: progress.update(task, completed=share))


def _show(diagnosis: "Diagnosis") -> None:
    from rich import box
    from rich.table import Table

    from foredraft.cli import display

    terminal.write(f"model: {diagnosis.model}\ndrafter: {diagnosis.drafter}\n")
    if diagnosis.accept_length is not None:
        terminal.write(f"method: {diagnosis.method}, {diagnosis.draft_tokens} draft tokens\n")
        terminal.write("vocabulary, widths and tensors: they fit\n")
        if diagnosis.layout:
            terminal.write(f"rotary layout: {diagnosis.layout}, from {diagnosis.layout_source}\n")
        table = Table("Setting", "Value", "Accept length", "Change", "", box=box.SIMPLE_HEAD, show_edge=False)
        table.add_row("as configured", "", f"{diagnosis.accept_length:.2f}")
        for trial in diagnosis.trials:
            figures = f"{trial.accept_length:.2f}", f"{trial.gain:+.1%}", "better" if trial.clearly_better else ""
            table.add_row(trial.setting, trial.value, *figures)
        terminal.write("\n")
        display.show_table(table)
    terminal.write(
        f"\nFault: {diagnosis.fault}\n" if diagnosis.fault else "\nHealthy: no setting tried is clearly better.\n"
    )
