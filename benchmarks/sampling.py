"""The speed of sampled against greedy decoding, interleaved step by step. docs/performance.md has the figures.

A drafted step's cost is compared as well as its yield: a drafter guesses a random draw less often than the best token,
which is no cost of the sampler.
"""

import argparse
import time
from dataclasses import replace

from foredraft import SamplingParams
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.core.config import EngineConfig
from foredraft.core.processor import processor_name
from foredraft.engine.core import Engine
from foredraft.engine.loading import load_target
from foredraft.engine.prompts import EncodedPrompt, encode_prompts

GREEDY = SamplingParams(temperature=0, ignore_eos=True, seed=0)
ARMS = {
    "greedy": GREEDY,
    "temperature 0.7": replace(GREEDY, temperature=0.7),
    "and top-p 0.9": replace(GREEDY, temperature=0.7, top_p=0.9),
    "and top-k 40, min-p, three penalties": replace(
        GREEDY,
        temperature=0.7,
        top_p=0.9,
        top_k=40,
        min_p=0.05,
        presence_penalty=0.1,
        frequency_penalty=0.1,
        repetition_penalty=1.05,
    ),
}


def measure(engines: dict[str, Engine], prompts: list[EncodedPrompt], num_steps: int, speculate: bool) -> None:
    seconds, num_tokens = dict.fromkeys(ARMS, 0.0), dict.fromkeys(ARMS, 0)
    for prompt in prompts:
        replies = {
            name: engines[name].submit(prompt.tokens, replace(arm, speculate=speculate)) for name, arm in ARMS.items()
        }
        for engine in engines.values():
            engine.step()  # the prefill
        for _ in range(num_steps):
            for name, engine in engines.items():
                started = time.perf_counter()
                engine.step()
                seconds[name] += time.perf_counter() - started
        for name, reply in replies.items():
            num_tokens[name] += len(reply.token_ids) - 1
            engines[name].release(reply)
    for name in ARMS:
        steps, gain = seconds["greedy"] / seconds[name], num_tokens[name] / num_tokens["greedy"]
        print(f"{'drafted' if speculate else 'plain'}, {name}: steps/s {steps:.1%}, tokens/s {steps * gain:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verify", default="coupled")
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--steps", type=int, default=48)
    arguments = parser.parse_args()

    loaded, selection = load_target(EngineConfig(verify=arguments.verify))
    engines = {name: loaded.with_drafters(selection).engine(1 / len(ARMS)) for name in ARMS}
    ((_, questions),) = prompt_sets(["gsm8k"], arguments.limit)
    print(f"{processor_name()}, {loaded.threads} threads; each as a share of greedy")
    for speculate in (False, True):
        measure(engines, encode_prompts(engines["greedy"], questions), arguments.steps, speculate)


if __name__ == "__main__":
    main()
