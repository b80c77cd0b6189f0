"""Measures drafters by replay, on built-in prompts."""

from collections.abc import Sequence
from pathlib import Path

from foredraft.conversation import Dialogue
from foredraft.drafters.protocol import Drafter
from foredraft.engine.limits import Limits
from foredraft.engine.prompts import encode_raw
from foredraft.engine.replay import Acceptance, Transcriber, replay
from foredraft.errors import CheckpointError, OptionError, PromptError
from foredraft.models.target import Target
from foredraft.models.tokenizer import Tokenizer

PROMPTS = (Path(__file__).parent / "probe_prompts.txt").read_text(encoding="utf-8").splitlines()

_MIN_CONTEXT = 32


class Probe:
    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        limits: Limits,
        taps: Sequence[int],
        num_prompts: int,
        max_tokens: int,
    ) -> None:
        """`taps` must hold those of every drafter to be measured."""
        if limits.max_model_len < _MIN_CONTEXT:
            raise OptionError(
                f"measuring a drafter takes a context of {_MIN_CONTEXT} tokens, and there is room for "
                f"{limits.max_model_len}; raise --max-model-len or --kv-cache-memory-bytes"
            )
        self._target = target
        transcriber = Transcriber(target, tokenizer, limits, taps)
        prompts = [
            encode_raw(transcriber.engine, _encode(tokenizer, text)[-(limits.max_model_len // 2) :]).tokens
            for text in PROMPTS[:num_prompts]
        ]
        self._transcripts = transcriber.answer(prompts, max_tokens, min_tokens=max_tokens // 4)

    def measure(self, drafter: Drafter, draft_tokens: int) -> Acceptance:
        return replay(self._target, self._transcripts, drafter, draft_tokens)


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        return tokenizer.encode(tokenizer.render(Dialogue.of([{"role": "user", "content": text}])), templated=True)
    except (CheckpointError, PromptError):  # it has no chat template, or one that wants more than a user's turn
        return tokenizer.encode(f"Question: {text}\nAnswer:")
