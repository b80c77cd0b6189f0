"""`foredraft cache`: what is kept on disk between runs, by model."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import typer
from typer import Argument, Option

from foredraft.cli import terminal
from foredraft.core.cache_entries import LIMIT_VARIABLE, Kind, Listed, limit_bytes, listed_entries, listed_name
from foredraft.core.errors import OptionError
from foredraft.core.files import cache_folder

_NO_MODEL = "(no model)"

AsJson = Annotated[bool, Option("--json", help="Print one line of JSON for each entry.")]

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def cache(context: typer.Context, as_json: AsJson = False) -> None:
    """List or remove packed weights, fitted drafters and the like."""
    if context.invoked_subcommand is None:
        show(as_json)


@app.command("list")
@app.command("ls", hidden=True)
def show(as_json: AsJson = False) -> None:
    """List what is kept, by model. This is the default."""
    limit, entries = limit_bytes(), listed_entries()[::-1]
    if as_json:
        for entry in entries:
            terminal.write(json.dumps(_fields(entry)) + "\n")
        return
    by_model = defaultdict[str, dict[tuple[Kind, str], list[Listed]]](lambda: defaultdict(list))
    for entry in entries:
        by_model[entry.model][entry.kind, entry.detail].append(entry)
    for model, groups in by_model.items():
        terminal.write(f"{_one_line(model) or _NO_MODEL}\n")
        for group in sorted(groups.values(), key=_num_bytes, reverse=True):
            terminal.write(_line(group))
    limited = [entry for entry in entries if not entry.kind.is_learned]
    terminal.write(f"{_size(_num_bytes(entries))} in {cache_folder()}\n")
    terminal.write(f"{_size(_num_bytes(limited))} can be rebuilt, and stays under {_size(limit)} ({LIMIT_VARIABLE})\n")


@app.command()
@app.command("rm", hidden=True)
def remove(
    models: Annotated[list[str] | None, Argument(metavar="MODEL", help="As the list names them.")] = None,
    everything: Annotated[bool, Option("--all", help="Those of every model.")] = False,
    kinds: Annotated[list[Kind] | None, Option("--kind", help="Only entries of this kind. Repeatable.")] = None,
) -> None:
    """Remove what is kept for some models. The models' own files stay."""
    if bool(models) == everything:
        raise OptionError("name the models whose entries are to go, or give --all; `foredraft cache` lists them")
    entries = [entry for entry in listed_entries() if not kinds or entry.kind in kinds]
    if models:
        entries = list(dict.fromkeys(entry for model in models for entry in _of_model(entries, model)))
    removed, reasons = [], []
    for entry in entries:
        try:
            if entry.remove():
                removed.append(entry)
            else:
                reasons.append(f"{entry.model or entry.path} is in use; stop the program that runs it")
        except OSError as error:
            reasons.append(f"{entry.path} cannot be removed ({error.strerror or error})")
    terminal.write(f"removed {_size(_num_bytes(removed))}\n")
    if reasons:
        staying = _size(_num_bytes(entries) - _num_bytes(removed))
        raise OptionError(f"{staying} stayed: {reasons[0]}")


def _of_model(entries: Sequence[Listed], model: str) -> list[Listed]:
    """Its files may be gone by now."""
    names = {model, listed_name(model)}
    found = [entry for entry in entries if entry.model in names]
    found = found or [entry for entry in entries if entry.model == os.path.abspath(os.path.expanduser(model))]
    if not found:
        raise OptionError(f"nothing of that kind is kept for {model}; `foredraft cache` lists what is")
    return found


def _line(group: Sequence[Listed]) -> str:
    """For entries of one kind and detail, the latest first."""
    latest = group[0]
    what = f"{latest.kind.value} ({_one_line(latest.detail)})" if latest.detail else latest.kind.value
    is_in_use = any(entry.is_in_use() for entry in group)
    used = "in use" if is_in_use else f"used {datetime.fromtimestamp(latest.used_at):%Y-%m-%d %H:%M}"
    return f"  {what:<32} {_size(_num_bytes(group)):>10}  {used}\n"


def _fields(entry: Listed) -> dict[str, object]:
    return {
        "model": entry.model,
        "kind": entry.kind.value,
        "detail": entry.detail,
        "bytes": entry.num_bytes,
        "used_at": round(entry.used_at),
        "in_use": entry.is_in_use(),
        "rebuildable": not entry.kind.is_learned,
        "path": str(entry.path),
    }


def _one_line(text: str) -> str:
    return terminal.visible(" ".join(text.splitlines()))


def _num_bytes(entries: Sequence[Listed]) -> int:
    return sum(entry.num_bytes for entry in entries)


def _size(num_bytes: int) -> str:
    from rich.filesize import decimal

    return decimal(num_bytes)
