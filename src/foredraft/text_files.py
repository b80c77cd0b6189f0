"""Text as editors and shells save it: UTF-8, or what a byte order mark says, with any line ends."""

import codecs
import io
import re
from collections.abc import Iterator

from foredraft.errors import PromptError

_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (b"", "utf-8-sig"),
)
_CHUNK_BYTES = 1 << 20
_LINE_END = re.compile(r"\r\n?|\n")


def decode_text(content: bytes, source: str) -> str:
    return "".join(read_chunks(io.BytesIO(content), source, keep_line_ends=True))


def read_chunks(file: io.BufferedIOBase, source: str, *, keep_line_ends: bool = False) -> Iterator[str]:
    """The text piece by piece, so that a file need not fit in memory. Line ends become line feeds."""
    content = file.read(_CHUNK_BYTES)
    encoding = next(name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark))
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=not keep_line_ends)
    line = 1
    while True:
        try:
            text = decoder.decode(content, final=not content)
        except UnicodeDecodeError as error:
            line += len(_LINE_END.findall(error.object[: error.start].decode(error.encoding, errors="ignore")))
            name = encoding.removesuffix("-sig").upper()
            raise PromptError(f"{source}, line {line}: this is not {name} text; save it as UTF-8") from error
        if "\0" in text:
            raise PromptError(f"{source} holds zero bytes, so it is not UTF-8 text; save it as UTF-8")
        yield text
        if not content:
            return
        content, line = file.read(_CHUNK_BYTES), line + text.count("\n")


def numbered_lines(chunks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """str.splitlines would also split at separators such as U+2028, which JSON strings may hold."""
    number, unfinished = 1, list[str]()
    for chunk in chunks:
        *ends, rest = chunk.split("\n")
        for end in ends:
            yield number, "".join([*unfinished, end])
            number, unfinished = number + 1, []
        unfinished.append(rest)
    yield number, "".join(unfinished)
