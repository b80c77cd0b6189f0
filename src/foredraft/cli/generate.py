import itertools
import json
import sys
from collections import deque
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from foredraft.cli import terminal
from foredraft.cli.options import CachingOptions, Limit, Raw, SamplingOptions
from foredraft.errors import OptionError

if TYPE_CHECKING:
    from foredraft.prompt_files import Prompt


def generate(
    options: CachingOptions,
    sampling: SamplingOptions,
    prompt: Annotated[str | None, Argument(help="Read from standard input if left out.")] = None,
    prompts: Annotated[list[Path] | None, Option(help="A file of prompts: JSON Lines, or one on each line.")] = None,
    limit: Limit = None,
    raw: Raw = False,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each prompt.")] = False,
    image: Annotated[list[Path] | None, Option(help="An image to go with each prompt. Repeatable.")] = None,
) -> None:
    """Answer a prompt, or a file of prompts."""
    from foredraft.conversation import with_images
    from foredraft.images import read_image_file

    config, params = options.config(), sampling.params()
    if image and raw:
        raise OptionError("--image needs the chat template, which gives it its place; leave --raw out")
    images = [read_image_file(path, config.max_image_pixels) for path in image or ()]
    questions = [
        replace(question, messages=[*question.messages[:-1], with_images(question.messages[-1], images)])
        for question in _gather(prompt, prompts or [], limit)
    ]

    with terminal.loading():
        from foredraft.engine.loading import load
        from foredraft.engine.prompts import encode_prompts
        from foredraft.engine.reply import Reply

        engine = load(config).engine()
        unsent = iter(encode_prompts(engine, questions, raw=raw))
    replies: deque[Reply] = deque()

    def fill() -> None:
        """A prompt is sent, and its images are seen, only when there is room for it."""
        for each in itertools.islice(unsent, engine.limits.max_num_seqs - engine.num_requests):
            replies.append(engine.submit(each.tokens, params, each.see()))

    for question in questions:
        fill()
        reply = replies.popleft()
        if prompts and not as_json:
            terminal.write(f"### {question.id}\n")
        while reply.finish_reason is None:
            fill()
            engine.step()
            if not as_json:
                terminal.write(reply.take_delta().text)
        completion = reply.completion(question.id)
        if as_json:
            terminal.write(json.dumps(asdict(completion)) + "\n")
        else:
            terminal.write(reply.take_delta().text + "\n")
            terminal.note_speed(completion)


def _gather(prompt: str | None, files: list[Path], limit: int | None) -> list["Prompt"]:
    from foredraft.prompt_files import Prompt, read_prompt_files
    from foredraft.text_files import decode_text

    if files:
        if prompt is not None:
            raise OptionError("both a prompt and --prompts were given; use one of them")
        return read_prompt_files(files, limit)
    if limit is not None:
        raise OptionError("--limit applies to a file of prompts; add --prompts")
    if prompt is None and sys.stdin and not sys.stdin.isatty():
        prompt = decode_text(sys.stdin.buffer.read(), "standard input").rstrip("\r\n")
    if not prompt:
        raise OptionError("there is no prompt; give one as an argument, on standard input, or with --prompts FILE")
    return [Prompt.of_text(0, prompt)]
