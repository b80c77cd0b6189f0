import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from foredraft.cli import terminal
from foredraft.cli.idle import IdleOptions, meanwhile
from foredraft.cli.options import ModelArgument, SamplingOptions
from foredraft.core.errors import PromptError
from foredraft.core.imports import importing_engine

if TYPE_CHECKING:
    from foredraft.adapt.idle import IdleWork


def chat(
    options: IdleOptions,
    sampling: SamplingOptions,
    name: ModelArgument = None,
    image: Annotated[list[Path] | None, Option(help="An image to go with the first message. Repeatable.")] = None,
) -> None:
    """Hold a conversation. /image FILE adds a picture; /reset forgets it all; /exit or Ctrl-D ends it."""
    from foredraft.chat.conversation import with_images
    from foredraft.chat.images import read_image_file

    config, params = options.with_model(name).config(), sampling.params()
    images = [read_image_file(path, config.max_image_pixels) for path in image or ()]

    history: list[Mapping[str, object]] = []
    refused = False
    with terminal.loading():
        with importing_engine(config.model):
            from foredraft.adapt.idle import IdleWork
            from foredraft.engine.loading import load
            from foredraft.llm import LLM

        news: list[str] = []
        idle = IdleWork(load(config), 1, news.append)
    with LLM._around(idle.engine) as llm:
        for line in _awaited(_lines(), idle, news):
            command, argument = [*line.split(maxsplit=1), ""][:2]
            if line.strip() == "/reset":
                history, images = [], []
                terminal.note("[new conversation]")
                continue
            if command == "/image":
                try:
                    images.append(read_image_file(_typed_path(argument), config.max_image_pixels))
                    terminal.note("[the image goes with your next message]")
                except PromptError as error:
                    terminal.report_error(str(error))
                    refused = True
                continue
            messages = [*history, with_images({"role": "user", "content": line}, images)]
            try:
                with closing(llm.stream(messages, params)) as deltas:
                    for delta in deltas:
                        terminal.write(delta.text)
                        if delta.completion:
                            terminal.write("\n")
                            terminal.note_speed(delta.completion)
                            history = [*messages, {"role": "assistant", "content": delta.completion.text}]
                            images = []
            except PromptError as error:
                terminal.report_error(f"{error}{', or /reset the conversation' if history or images else ''}")
                refused = True
            except KeyboardInterrupt:
                terminal.write("\n")
                terminal.note("[turn dropped]")
    if images:
        terminal.report_error("no message was answered after the image, so the model never saw it")
    if (refused or images) and not _interactive():  # a script cannot see the message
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


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    if not (text := text.strip()):
        raise PromptError("/image needs the name of a file")
    with suppress(ValueError):
        if not os.path.exists(text) and len(words := shlex.split(text)) == 1:
            text = words[0]
    return Path(os.path.expanduser(text))


def _lines() -> Iterator[str]:
    for line in _typed_lines() if _interactive() else _piped_lines():
        line = line.removeprefix("\ufeff")
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _piped_lines() -> Iterator[str]:
    try:
        yield from iter(sys.stdin.readline, "")
    except OSError as error:  # nohup leaves one that is open only for writing
        raise PromptError(f"standard input cannot be read: {error.strerror}") from error


def _typed_lines() -> Iterator[str]:
    terminal.note("/image FILE adds a picture; /reset forgets the conversation; /exit or Ctrl-D ends it.")
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    with suppress(EOFError):
        while True:
            yield input("\n> ")


def _interactive() -> bool:
    return sys.stdin.isatty()
