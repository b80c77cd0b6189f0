"""How a byte-level tokenizer cuts text into words. A GGUF file holds only a name for that, `tokenizer.ggml.pre`."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    """A capital begins a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """A word that is a token is taken as it is, whatever the merges would make of it."""
    composes: bool = False
    """Text is put in Unicode's form NFC. Newer files say so themselves."""
    adds_start: bool = False
    """For a file that does not say."""

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_PLAIN = Splitting((_GPT2,))
_SINGLE_DIGITS = Splitting((_DIGIT, _GPT2))
_LLAMA3 = Splitting((_words(_THREE_DIGITS),), whole_words=True, adds_start=True)
_QWEN2 = Splitting((_words(_DIGIT),), composes=True)
_TEKKEN = Splitting((_cased_words(_DIGIT),), whole_words=True, adds_start=True)

SPLITTINGS = {
    **dict.fromkeys(["gpt-2", "phi-2", "mellum", "granite-docling"], _PLAIN),
    **dict.fromkeys(["olmo", "mpt"], Splitting((_GPT2,), composes=True)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _SINGLE_DIGITS),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"], _LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen", "megrez"], _QWEN2),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
    "tekken-num3": Splitting((_cased_words(_THOUSANDS),), whole_words=True, adds_start=True),
    "smaug-bpe": Splitting((_words(_THREE_DIGITS),), whole_words=True),
    "dbrx": Splitting((_words(_THREE_DIGITS),)),
    "qwen35": Splitting((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "gpt-4o": Splitting((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}
_BY_ARCHITECTURE = {
    ("refact", "granite"): "gpt-2",  # the converter names a tokenizer by its ids for one text, which these two share
    ("default", "gptoss"): "gpt-4o",  # Ollama's converter has no name for this and the next
    ("default", "mistral3"): "tekken",
    ("", "qwen2"): "qwen2",  # Qwen1.5's files are older than the key
}


def splitting_of(name: str, architecture: str) -> Splitting | None:
    return SPLITTINGS.get(_BY_ARCHITECTURE.get((name, architecture), name))
