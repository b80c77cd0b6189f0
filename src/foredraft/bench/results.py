"""A benchmark's figures. docs/reference/commands.md defines each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from foredraft.core.repetition import loop_start
from foredraft.core.request import Completion


@dataclass(frozen=True)
class Side:
    """What one way of decoding did with the prompts."""

    completions: Sequence[Completion]
    seconds: float
    drafted: Counter[int]  # as in Reply, summed
    accepted: Counter[int]
    step: "StepProfile | None" = None


@dataclass(frozen=True)
class StepProfile:
    """The mean decoding step."""

    milliseconds: dict[str, float]  # by part
    rows: float
    bandwidth_share: float  # of the measured limit, counting what the target must read for one token
    python_milliseconds: float | None = None  # of all parts together, outside the native kernels, if those run


@dataclass(frozen=True)
class Timing:
    """Of one reply."""

    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float


@dataclass(frozen=True)
class Speed:
    tokens: int
    seconds: float
    tokens_per_second: float
    decode_tokens_per_second: float | None
    first_token_seconds: float
    step: StepProfile | None = None

    @classmethod
    def of(cls, side: Side) -> "Speed":
        timings = [Timing(c.text, len(c.token_ids), c.first_token_seconds, c.decode_seconds) for c in side.completions]
        return replace(cls.of_timings(timings, side.seconds), step=side.step)

    @classmethod
    def of_timings(cls, timings: Sequence[Timing], seconds: float) -> "Speed":
        tokens = sum(timing.tokens for timing in timings)
        decode_rate = _ratio(tokens - len(timings), sum(timing.decode_seconds for timing in timings))
        first_token = median(timing.first_token_seconds for timing in timings)
        return cls(tokens, seconds, tokens / seconds, decode_rate, first_token)


@dataclass(frozen=True, kw_only=True)
class Result:
    prompts: str
    num_prompts: int
    concurrency: int
    looping_share: float
    plain: Speed
    drafted: Speed | None = None
    speedup: float | None = None
    decode_speedup: float | None = None
    accept_length: float | None = None
    accept_length_without_loops: float | None = None
    acceptance_by_position: list[float] = field(default_factory=list)
    tokens_equal: bool | None = None

    @classmethod
    def of(cls, prompts: str, num_prompts: int, concurrency: int, plain: Side, drafted: Side | None) -> "Result":
        judged = (drafted or plain).completions
        loopless = [completion for completion in judged if loop_start(completion.token_ids) is None]
        result = cls(
            prompts=prompts,
            num_prompts=num_prompts,
            concurrency=concurrency,
            looping_share=1 - len(loopless) / len(judged),
            plain=Speed.of(plain),
        )
        if drafted is None:
            return result
        speed = Speed.of(drafted)
        return replace(
            result,
            drafted=speed,
            speedup=speed.tokens_per_second / result.plain.tokens_per_second,
            decode_speedup=_ratio(speed.decode_tokens_per_second, result.plain.decode_tokens_per_second),
            accept_length=_accept_length(judged),
            accept_length_without_loops=_accept_length(loopless),
            acceptance_by_position=[drafted.accepted[p] / drafted.drafted[p] for p in sorted(drafted.drafted)],
            tokens_equal=[c.token_ids for c in plain.completions] == [c.token_ids for c in judged],
        )


def _accept_length(completions: Sequence[Completion]) -> float | None:
    return _ratio(sum(len(c.token_ids) - 1 for c in completions), sum(c.steps for c in completions))


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None
