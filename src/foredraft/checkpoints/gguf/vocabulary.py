"""A tokenizer from the keys of a GGUF file."""

import re
from dataclasses import replace
from enum import IntEnum

from tokenizers import AddedToken, Tokenizer, processors

from foredraft.checkpoints.gguf.metadata import Metadata
from foredraft.checkpoints.gguf.vocabulary_models import SPACE, Merge, byte_level, merges_by_score, of_pieces
from foredraft.checkpoints.gguf.vocabulary_splits import SPLITTINGS, Splitting, splitting_of
from foredraft.core.errors import CheckpointError

_KEY = "tokenizer.ggml."
_LONGEST_PIECE = 1 << 10  # far beyond any real one; finding a piece's merges takes the square of its length
_MARKER = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
_GEMMA4_MARKER = re.compile(r'<\|\w+\|?>|<\w+\|>|<\|"\|>')
_PREFIXES = ("always", "first", "never")


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_ADDED = (_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED)


def build_tokenizer(name: str, keys: Metadata) -> Tokenizer:
    try:
        return _Vocabulary(name, keys).tokenizer()
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(f"the tokenizer of {name} does not load ({error}); convert the model again") from error


def token_id(keys: Metadata, role: str) -> int | None:
    """`role` is one such as bos or eot."""
    return keys.optional(f"{_KEY}{role}_token_id", int)


class _Vocabulary:
    def __init__(self, name: str, keys: Metadata) -> None:
        self._name = name
        self._keys = keys
        self._architecture = keys.optional("general.architecture", str) or ""
        self._model = keys.needed(f"{_KEY}model", str)
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise CheckpointError(
                f"{name} has a tokenizer of the kind {self._model!r}, which is not supported; "
                "use the model's safetensors"
            )
        keys.needed(f"{_KEY}tokens", list)
        self._tokens = list(keys.listed(f"{_KEY}tokens", str) or [])
        self._types = list(self._for_each_token("token_type", int) or [_Type.NORMAL] * len(self._tokens))
        while self._tokens and self._types[-1] == _Type.UNUSED and self._tokens[-1].startswith("[PAD"):
            del self._tokens[-1], self._types[-1]  # the converter's filler, up to the rows of the embedding
        self._mark_controls()
        self._prefix = self._space_prefix()
        if self._model != "gpt2" and self._prefix == "never":
            self._restore_spaces()

    def tokenizer(self) -> Tokenizer:
        ids = self._base_ids()
        if self._model == "gpt2":
            splitting = self._splitting()
            tokenizer, adds_start = byte_level(ids, self._stored_merges(ids), splitting), splitting.adds_start
        else:
            merges = self._stored_merges(ids) if self._model == "gemma4" else self._scored_merges()
            unknown = self._tokens[self._types.index(_Type.UNKNOWN)] if _Type.UNKNOWN in self._types else None
            tokenizer, adds_start = of_pieces(ids, merges, unknown if unknown in ids else None, self._prefix), True
        tokenizer.add_tokens([self._added(id) for id, kind in enumerate(self._types) if kind in _ADDED])
        if self._model != "gemma4":  # its first files wrongly say no
            adds_start = self._flag("add_bos_token", adds_start)
        start = self._spelling("bos") if adds_start else None
        if start is not None:
            token = {"id": "start", "ids": [token_id(self._keys, "bos")], "tokens": [start]}
            tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[token])
        return tokenizer

    def _mark_controls(self) -> None:
        """Older files call some normal or user-defined, and the converter so calls Gemma 4's, to have them printed."""
        ends = {token_id(self._keys, role) for role in ("bos", "eos", "eot", "eom")}
        marker = _GEMMA4_MARKER if self._model == "gemma4" else _MARKER
        for id, token in enumerate(self._tokens):
            if id in ends or marker.fullmatch(token):
                self._types[id] = _Type.CONTROL

    def _base_ids(self) -> dict[str, int]:
        """Added tokens at the end stay out, as in a tokenizer.json, where that marks them as plain text."""
        ids = {token: id for id, token in enumerate(self._tokens)}
        if len(ids) != len(self._tokens):
            twice = next(token for id, token in enumerate(self._tokens) if ids[token] != id)
            raise CheckpointError(f"{self._name} has the token {twice!r} twice; convert the model again")
        for token, kind in zip(reversed(self._tokens), reversed(self._types), strict=True):
            if kind not in _ADDED or not token or self._model != "gpt2":
                break
            del ids[token]
        return ids

    def _splitting(self) -> Splitting:
        name = self._keys.optional(f"{_KEY}pre", str) or ""
        splitting = splitting_of(name, self._architecture)
        if not splitting and name in ("", "default"):
            raise CheckpointError(
                f"{self._name} does not name its pre-tokenizer ({_KEY}pre), so its tokens cannot be trusted; "
                "get a newer file, or convert the model again"
            )
        if not splitting:
            raise CheckpointError(
                f"{self._name} has the pre-tokenizer {name!r}, which is not supported; use the model's safetensors. "
                f"These are: {', '.join(sorted(SPLITTINGS))}"
            )
        for change in ("normalizer.lowercase", "normalizer.strip_accents"):
            if self._flag(change, False):
                raise self._keys.wrong(_KEY + change, "false")
        return replace(splitting, composes=self._flag("normalizer.nfc", splitting.composes))

    def _stored_merges(self, ids: dict[str, int]) -> list[Merge]:
        if any(len(token) > 1 for token in ids):
            self._keys.needed(f"{_KEY}merges", list)
        merges = []
        for merge in self._keys.listed(f"{_KEY}merges", str) or []:
            left, _, right = merge.partition(" ")
            if left + right not in ids:  # the library would panic
                raise CheckpointError(f"the merge {merge!r} of {self._name} makes no token; convert the model again")
            merges.append((left, right))
        return merges

    def _scored_merges(self) -> list[Merge]:
        scores = self._for_each_token("scores", float) or [0.0] * len(self._tokens)
        pieces = {
            token: score
            for token, kind, score in zip(self._tokens, self._types, scores, strict=False)
            if kind == _Type.NORMAL and len(token) <= _LONGEST_PIECE
        }
        return merges_by_score(pieces)

    def _space_prefix(self) -> str:
        usually = self._architecture != "gemma3"  # Ollama's converter never writes the key
        if self._model != "llama" or not self._flag("add_space_prefix", usually):
            return "never"
        key = f"{_KEY}metaspace.prepend_scheme"
        if (stated := self._keys.optional(key, str)) is None:
            # Mistral's templates write the space behind this token themselves, and older files do not say so.
            return "first" if "[INST]" in self._tokens else "always"
        if stated not in _PREFIXES:
            raise self._keys.wrong(key, f"one of {', '.join(_PREFIXES)}")
        return stated

    def _restore_spaces(self) -> None:
        """The converter writes real spaces into user-defined pieces, such as Gemma's indents."""
        taken = set(self._tokens)
        for id, token in enumerate(self._tokens):
            if " " in token and self._types[id] == _Type.USER_DEFINED and token.replace(" ", SPACE) not in taken:
                self._tokens[id] = token.replace(" ", SPACE)

    def _added(self, id: int) -> AddedToken:
        token = self._tokens[id]
        special = self._types[id] != _Type.USER_DEFINED
        escaped = not special and self._model != "gpt2" and self._prefix == "never" and SPACE in token
        lstrip, rstrip = self._strips(token)
        return AddedToken(token, special=special, normalized=escaped, lstrip=lstrip, rstrip=rstrip)

    def _strips(self, token: str) -> tuple[bool, bool]:
        """Whether it swallows the spaces before and behind it. The format has no key for this habit of Phi's."""
        if self._architecture != "phi3":
            return False, False
        if self._keys.get(f"{_KEY}pre") == "dbrx":  # Phi-4
            return True, True
        return False, token not in ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>")

    def _spelling(self, role: str) -> str | None:
        id = token_id(self._keys, role)
        return self._tokens[id] if id is not None and 0 <= id < len(self._tokens) else None

    def _flag(self, name: str, default: bool) -> bool:
        stated = self._keys.optional(_KEY + name, bool)
        return default if stated is None else stated

    def _for_each_token(self, name: str, kind: type[float]) -> list[float] | None:
        values = self._keys.listed(_KEY + name, kind)
        if values is not None and len(values) != len(self._keys[f"{_KEY}tokens"]):
            raise self._keys.wrong(_KEY + name, "a list with an item for each token")
        return values
