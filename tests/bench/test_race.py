from collections import Counter
from dataclasses import replace

import pytest

from foredraft import Completion
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.bench.race import Race
from foredraft.bench.results import Result, Side
from foredraft.engine.prompts import EncodedPrompt
from tests.support import tiny
from tests.support.engines import OracleDrafter, complete, engine_with, greedy, loaded_target, wrong_at


def completion(token_ids, steps, decode_seconds):
    return Completion(
        id=0,
        text="",
        token_ids=token_ids,
        finish_reason="stop",
        prompt_tokens=1,
        steps=steps,
        accept_length=(len(token_ids) - 1) / steps,
        first_token_seconds=0.5,
        decode_seconds=decode_seconds,
    )


def test_figures_are_pooled_over_replies_and_loops_are_set_apart():
    varied, looping = list(range(21)), [7] * 81
    plain = Side([completion(varied, 20, 2), completion(looping, 80, 8)], 12, Counter(), Counter())
    drafted = Side(
        [completion(varied, 10, 2), completion(looping, 15, 3)], 8, Counter({1: 25, 2: 20}), Counter({1: 20})
    )
    result = Result.of("set", 2, 1, plain, drafted)
    assert (result.plain.tokens_per_second, result.speedup, result.decode_speedup) == (8.5, 1.5, 2)
    assert (result.accept_length, result.accept_length_without_loops, result.looping_share) == (4, 2, 0.5)
    assert (result.acceptance_by_position, result.tokens_equal) == ([0.8, 0], True)
    changed = replace(drafted, completions=[completion(varied[::-1], 10, 2), drafted.completions[1]])
    assert Result.of("set", 2, 1, plain, changed).tokens_equal is False


@pytest.mark.parametrize("concurrency", [1, 2, 7])
def test_a_race_measures_a_drafter_of_known_accept_length(tiny_llama, concurrency):
    loaded, params = loaded_target(tiny_llama), greedy(13, ignore_eos=True)
    prompts = [tiny.random_tokens(9, seed) for seed in range(3)]
    sequences = [p + c.token_ids for p, c in zip(prompts, complete(engine_with(loaded), prompts, params), strict=True)]
    race, shares = (
        Race(replace(loaded, drafters=[OracleDrafter(sequences, wrong_at(2))], draft_tokens=4, planned=False), params),
        [],
    )
    result = race.run("set", list(map(EncodedPrompt, prompts)), concurrency, shares.append)
    assert (result.accept_length, result.acceptance_by_position, result.tokens_equal) == (3, [1, 1, 0, 0], True)
    assert result.plain.tokens == result.drafted.tokens == 13 * (9 if concurrency == 7 else 3)
    assert sum(shares) == pytest.approx(1)


def test_the_built_in_sets():
    assert [(name, len(prompts)) for name, prompts in prompt_sets([], None)] == [
        ("gsm8k", 4),
        ("humaneval", 4),
        ("mtbench", 4),
    ]
    assert len(prompt_sets(["gsm8k"], None)[0][1]) == 32
