"""The `foredraft` command. Commands import the engine when they run, so that help and usage errors are instant."""

import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from foredraft.cli import bench, chat, doctor, generate, serve, train
from foredraft.cli.options import with_option_groups
from foredraft.cli.terminal import report_error, showing_log
from foredraft.errors import ForedraftError

_USER_ERROR = 2
_INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate.generate, chat.chat, serve.serve, bench.bench, train.train, doctor.doctor):
    app.command()(with_option_groups(command))


@app.callback(invoke_without_command=True)
def foredraft(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Speculative decoding for LLMs, with exactly the target's output."""
    if version:
        print(f"foredraft {metadata.version('foredraft')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def run(arguments: Sequence[str]) -> int:
    """Run the command and return its exit status."""
    try:
        with showing_log():
            return app(list(arguments), prog_name="foredraft", standalone_mode=False) or 0
    except ForedraftError as error:
        report_error(str(error))
        return _USER_ERROR
    except typer.TyperException as error:
        report_error(f"{error.format_message()} (see --help)")
        return _USER_ERROR
    except (typer.Abort, KeyboardInterrupt):
        return _INTERRUPTED


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice is about its own decoders
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    if sys.stdin:  # bytes that are not text then reach the prompt check, which names them
        sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
