"""The `foredraft` command. Commands import the engine when they run, so that help and usage errors are instant."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from foredraft import __version__
from foredraft.cli import bench, cache, chat, doctor, foreign_flags, generate, pull, serve, streams, train
from foredraft.cli.options import with_option_groups
from foredraft.cli.terminal import report_error, showing_log
from foredraft.core.errors import ForedraftError
from foredraft.core.standard_error import never_wait_for_reader

_USER_ERROR = 2
_INTERRUPTED = 130
_COMPLETION_FLAGS = {"--install-completion", "--show-completion"}
_COLLECT_EVERY = 50_000  # new objects; at Python's own rate, collecting adds half a second to the imports

app = typer.Typer(
    # Typer checks these flags with pydantic, whose import every other command would pay for.
    add_completion="_FOREDRAFT_COMPLETE" in os.environ or not _COMPLETION_FLAGS.isdisjoint(sys.argv[1:2]),
    epilog="--install-completion sets up your shell's completion, and --show-completion prints its script.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate.generate, chat.chat, serve.serve, bench.bench, train.train, doctor.doctor, pull.pull):
    app.command()(with_option_groups(command))
app.add_typer(cache.app, name="cache")


# Typer's own help option is validated with pydantic, whose import would double the time to a command's help.
@app.callback(invoke_without_command=True, add_help_option=False)
def foredraft(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
    help: Annotated[bool, typer.Option("-h", "--help", help="Show this message and exit.")] = False,
) -> None:
    """Speculative decoding for LLMs, with exactly the target's output."""
    if version or help or context.invoked_subcommand is None:
        print(f"foredraft {__version__}" if version else context.get_help())
        raise typer.Exit


def run(arguments: Sequence[str]) -> int:
    """Run the command and return its exit status."""
    try:
        foreign_flags.check_keys(arguments)
        with showing_log():
            return app(list(arguments), prog_name="foredraft", standalone_mode=False) or 0
    except ForedraftError as error:
        report_error(str(error))
        return _USER_ERROR
    except typer.TyperException as error:
        report_error(_usage_message(error, arguments))
        return _USER_ERROR
    except (typer.Abort, KeyboardInterrupt):
        return _INTERRUPTED


def _usage_message(error: typer.TyperException, arguments: Sequence[str]) -> str:
    context = getattr(error, "ctx", None)
    own_flags = [flag for parameter in context.command.params for flag in parameter.opts] if context else []
    advice = foreign_flags.advice(arguments, own_flags) if hasattr(error, "option_name") else None
    return advice or f"{error.format_message()} (see --help)"


def main() -> None:
    gc.set_threshold(_COLLECT_EVERY)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice is about its own decoders
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    streams.take_over()
    if sys.argv[1:2] == ["serve"]:
        never_wait_for_reader()
    sys.exit(run(sys.argv[1:]))
