import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from foredraft.cli import piped, terminal
from foredraft.cli.abilities import AbilityOptions
from foredraft.cli.options import CachingOptions, Limit, Raw, SamplingOptions
from foredraft.core.errors import OptionError
from foredraft.core.imports import importing_engine

if TYPE_CHECKING:
    from foredraft.prompts import Prompt
    from foredraft.prompts.rows import PromptFiles

_log = logging.getLogger(__name__)

_STANDARD_INPUT = "-"
_PROMPTS_HELP = "A file of prompts: JSON, JSON Lines, CSV, TSV, or one on each line. Repeatable."
_OUT_HELP = "Write the replies to this .jsonl, .csv or .tsv file. Run the command again to resume."


def generate(
    options: CachingOptions,
    sampling: SamplingOptions,
    abilities: AbilityOptions,
    prompt: Annotated[str | None, Argument(help="A piped document goes before it. - is standard input.")] = None,
    dash: Annotated[str | None, Argument(metavar="[-]", help="Wait for the document, however long it takes.")] = None,
    prompts: Annotated[list[Path] | None, Option(help=_PROMPTS_HELP)] = None,
    template: Annotated[str | None, Option(help='Builds each prompt from columns, as in "Classify: {text}".')] = None,
    out: Annotated[Path | None, Option(help=_OUT_HELP)] = None,
    limit: Limit = None,
    raw: Raw = False,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each prompt.")] = False,
    image: Annotated[list[Path] | None, Option(help="An image to go with each prompt. Repeatable.")] = None,
) -> None:
    """Answer a prompt, or a file of prompts."""
    from foredraft.chat.images import read_image_file
    from foredraft.prompts import Prompt
    from foredraft.prompts.rows import PromptFiles
    from foredraft.prompts.template import Template

    config, params, document = options.config(), sampling.params(), piped.Document()
    reply_options = abilities.options()
    abilities.check(raw=raw, as_json=as_json or out is not None)
    if image and raw:
        raise OptionError("--image needs the chat template, which gives it its place; leave --raw out")
    words = [word for word in (prompt, dash) if word is not None]
    if words and prompts:
        raise OptionError("both a prompt and --prompts were given; use one of them")
    for flag, value in (("--limit", limit), ("--template", template), ("--out", out)):
        if value is not None and not prompts:
            raise OptionError(f"{flag} applies to a file of prompts; add --prompts")
    images = [read_image_file(path, config.max_image_pixels) for path in image or ()]
    files = PromptFiles(prompts or [], limit, raw, None if template is None else Template(template))
    if out is not None:
        from foredraft.cli.batch import BatchCommand

        BatchCommand(files, out, config, params, abilities, images).run(as_json=as_json)
        return
    questions = _read_files(files) if prompts else []
    text, may_have_document = ("", False) if prompts else _typed(words)

    with terminal.loading():
        with importing_engine(config.model):
            from foredraft.cli.answering import Answering
            from foredraft.engine.loading import load
            from foredraft.engine.opening import keeping_opening

        engine = load(config).engine()
        if may_have_document:
            text = _joined(document.read(), text)
        questions = [abilities.with_system(each).with_images(images) for each in questions or [Prompt.of_text(0, text)]]
        answering = Answering(engine, questions, params, reply_options, raw=raw, as_json=as_json, headed=bool(prompts))
    with keeping_opening(engine, config):
        answering.run()
    document.refuse_if_late()


def _read_files(files: "PromptFiles") -> list["Prompt"]:
    from foredraft.prompts import read_prompt_files

    if files.template:
        prompts = [files.prompt(row) for row in files.rows()]
    else:
        prompts = read_prompt_files(files.paths, files.limit, raw=files.raw)
    if files.limit is None and piped.has_unread_bytes():
        _log.warning("standard input is not read beside a file of prompts; put its text into the prompts")
    return prompts


def _typed(words: list[str]) -> tuple[str, bool]:
    """The prompt, and whether standard input is yet to be looked at."""
    texts = [word for word in words if word != _STANDARD_INPUT]
    if len(texts) > 1:
        raise OptionError("there are two prompts; put quotes around a prompt of several words")
    text = "".join(texts)
    is_awaited = _STANDARD_INPUT in words or not (text or sys.stdin.isatty())
    if is_awaited:
        document = piped.read_all()
        if text and not document.strip():
            raise OptionError("standard input is empty; give it the document, or leave - out")
        text = _joined(document, text)
    if not text:
        raise OptionError("there is no prompt; give one as an argument, on standard input, or with --prompts FILE")
    return text, not is_awaited


def _joined(document: str, question: str) -> str:
    """A model follows a question better when it comes last."""
    return f"{document}\n\n{question}" if document.strip() and question else question or document
