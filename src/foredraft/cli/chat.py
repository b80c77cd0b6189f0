import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict

import typer

from foredraft.cli import terminal
from foredraft.cli.options import EngineOptions, SamplingOptions
from foredraft.errors import PromptError


def chat(options: EngineOptions, sampling: SamplingOptions) -> None:
    """Hold a conversation. /reset forgets it; /exit or Ctrl-D ends it; Ctrl-C drops a turn."""
    config, params = options.config(), sampling.params()

    from foredraft.llm import LLM

    history: list[dict[str, str]] = []
    refused = False
    with terminal.holding_warnings():
        llm = LLM(**asdict(config))
    with llm:
        for line in _lines():
            if line.strip() == "/reset":
                history = []
                terminal.note("[new conversation]")
                continue
            messages = [*history, {"role": "user", "content": line}]
            try:
                with closing(llm.stream(messages, params)) as deltas:
                    for delta in deltas:
                        terminal.write(delta.text)
                        if delta.completion:
                            terminal.write("\n")
                            terminal.note_speed(delta.completion)
                            history = [*messages, {"role": "assistant", "content": delta.completion.text}]
            except PromptError as error:
                terminal.report_error(f"{error}{', or /reset the conversation' if history else ''}")
                refused = True
            except KeyboardInterrupt:
                terminal.write("\n")
                terminal.note("[turn dropped]")
    if refused and not _interactive():  # a script cannot see the message
        raise typer.Exit(2)


def _lines() -> Iterator[str]:
    for line in _typed_lines() if _interactive() else sys.stdin or ():
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _typed_lines() -> Iterator[str]:
    terminal.note("/reset forgets the conversation; /exit or Ctrl-D ends it.")
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    with suppress(EOFError):
        while True:
            yield input("\n> ")


def _interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()
