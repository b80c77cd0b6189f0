"""A short race between plain decoding and an exported drafter, as `foredraft bench` runs it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.bench.race import WARM_UP_TOKENS, Race
from foredraft.checkpoints.lora.opening import open_target
from foredraft.core.request import SamplingParams
from foredraft.drafters.selection import select_drafters
from foredraft.engine.loading import Loaded
from foredraft.engine.prompts import EncodedPrompt

_MAX_TOKENS = 128


@dataclass(frozen=True)
class Speeds:
    """Tokens per second after the first."""

    plain: float
    drafted: float
    num_replies: int


def measure_speeds(loaded: Loaded, drafter: Path, prompts: Iterable[EncodedPrompt], seconds: float) -> Speeds | None:
    deadline = time.monotonic() + seconds
    loaded = replace(loaded, config=replace(loaded.config, drafter=drafter, max_num_seqs=1, kv_cache_memory_bytes=None))
    selection = select_drafters(loaded.config, open_target(loaded.config), loaded.target.spec)
    race = Race(loaded.with_drafters(selection), SamplingParams(temperature=0))
    num_replies, num_tokens, spent, token_seconds = 0, [0, 0], [0.0, 0.0], 0.0
    for prompt in prompts:
        if not token_seconds:
            started = time.monotonic()
            race.warm_up(prompt)
            token_seconds = (time.monotonic() - started) / WARM_UP_TOKENS
        max_tokens = min(_MAX_TOKENS, int((deadline - (started := time.monotonic())) / token_seconds))
        if num_replies and max_tokens < _MAX_TOKENS / 2:
            break
        result = race.run("", [prompt], 1, max_tokens=max(WARM_UP_TOKENS, max_tokens))
        token_seconds = (time.monotonic() - started) / result.plain.tokens
        for side, speed in enumerate((result.plain, result.drafted)):
            if speed and speed.decode_tokens_per_second:
                num_tokens[side] += speed.tokens - 1
                spent[side] += (speed.tokens - 1) / speed.decode_tokens_per_second
        num_replies += 1
    return Speeds(num_tokens[0] / spent[0], num_tokens[1] / spent[1], num_replies) if all(spent) else None
