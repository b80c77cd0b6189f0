import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from foredraft.cli import terminal
from foredraft.cli.abilities import FormatOptions
from foredraft.cli.idle import IdleOptions, meanwhile
from foredraft.cli.options import ModelArgument, SamplingOptions
from foredraft.core.errors import PromptError
from foredraft.core.imports import importing_engine

if TYPE_CHECKING:
    from foredraft.adapt.idle import IdleWork


def chat(
    options: IdleOptions,
    sampling: SamplingOptions,
    form: FormatOptions,
    name: ModelArgument = None,
    image: Annotated[list[Path] | None, Option(help="An image to go with the first message. Repeatable.")] = None,
) -> None:
    """Hold a conversation. /help lists its commands; /bye or Ctrl-D ends it."""
    from foredraft.chat.images import read_image_file
    from foredraft.cli.talk import Talk

    config, params = options.with_model(name).config(), sampling.params()
    form.options()  # a mistake is named before the model loads
    read_image = partial(read_image_file, max_pixels=config.max_image_pixels)
    images = list(map(read_image, image or ()))

    with terminal.loading():
        with importing_engine(config.model):
            from foredraft.adapt.idle import IdleWork
            from foredraft.engine.loading import load
            from foredraft.engine.opening import keeping_opening
            from foredraft.llm import LLM

        news: list[str] = []
        idle = IdleWork(load(config), 1, news.append)
    with LLM._around(idle.engine) as llm, keeping_opening(idle.engine, config):
        talk = Talk(llm, idle.engine.tokenizer.template, params, form.keywords(), read_image)
        talk.system = form.system
        talk.images = images
        for line in _awaited(_lines(), idle, news):
            talk.take(line)
            if talk.is_over:
                break
    if talk.images:
        terminal.report_error("no message was answered after the image, so the model never saw it")
    if (talk.has_refused or talk.images) and not _interactive():  # a script cannot see the message
        raise typer.Exit(2)


def _awaited(lines: Iterator[str], idle: "IdleWork", news: list[str]) -> Iterator[str]:
    """The idle work's latest news is told once a line has come, since it would garble one that is being typed."""
    while True:
        with meanwhile(idle):
            line = next(lines, None)
        if news:
            terminal.note(f"[{news[-1]}]")
            news.clear()
        if line is None:
            return
        yield line


def _lines() -> Iterator[str]:
    for line in _typed_lines() if _interactive() else _piped_lines():
        line = line.removeprefix("\ufeff")
        if line.strip():
            yield line.rstrip("\r\n")


def _piped_lines() -> Iterator[str]:
    try:
        yield from iter(sys.stdin.readline, "")
    except OSError as error:  # nohup leaves one that is open only for writing
        raise PromptError(f"standard input cannot be read: {error.strerror}") from error


def _typed_lines() -> Iterator[str]:
    terminal.note("/help lists the commands; /bye or Ctrl-D ends the conversation.")
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    with suppress(EOFError):
        while True:
            yield input("\n> ")


def _interactive() -> bool:
    return sys.stdin.isatty()
