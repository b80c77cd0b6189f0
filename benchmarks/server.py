"""The server with the default model and drafter, on the clock of the official client.

.venv/bin/python -m benchmarks.server prefix | prediction | stream | soak | screenshot
"""

import argparse
import itertools
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from foredraft import LLM, SamplingParams
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.core.processor import processor_name
from tests.support.browser import ask, chromium, unlocked_page
from tests.support.servers import Server, serving

QUESTIONS = [str(prompt.messages[0]["content"]) for prompt in prompt_sets(["gsm8k"], None)[0][1]]
SETTINGS = ["timeout", "retries", "port", "workers", "backlog", "threads", "interval", "level", "limit", "offset"]
SECTIONS = ["server", "client", "database", "cache", "queue", "mailer"]


def timed(server: Server, content: str, **options: object) -> tuple[float, float, list[object], object]:
    """Seconds to the first token and to the last, each chunk's choice, and the usage."""
    started, arrivals, choices = time.perf_counter(), [], []
    for chunk in server.chat(
        content, stream=True, stream_options={"include_usage": True, "include_drafts": True}, **options
    ):
        arrivals += [time.perf_counter() - started] * len(chunk.choices)
        choices += chunk.choices
    return arrivals[0], arrivals[-1], choices, chunk.usage


def prefix(server: Server) -> None:
    tokens, firsts = server.http.post("/tokenize", json={"prompt": " ".join(QUESTIONS * 2)}).json()["tokens"], []
    for offset in range(5):
        text = server.http.post("/detokenize", json={"tokens": tokens[offset : offset + 1970]}).json()["prompt"]
        cold, warm = (timed(server, text, max_tokens=32) for _ in range(2))
        same = [choice.draft for choice in cold[2]] == [choice.draft for choice in warm[2]]
        print(f"{warm[3].prompt_tokens} tokens: cold {cold[0]:.2f} s, warm {warm[0]:.3f} s, same proposals: {same}")
        firsts.append(cold[0] / warm[0])
    print(f"median: {statistics.median(firsts):.0f} times sooner")


def prediction(server: Server) -> None:
    numbers = random.Random(0)
    file = "".join(f"{a}_{b} = {numbers.randrange(2, 500)}\n" for a, b in itertools.product(SECTIONS, SETTINGS))
    question = (
        f"```python\n{file}```\n\nIn this file, set cache_port to 6379. Write out the whole file, with no other change."
    )
    arms = {
        "plain": {"extra_body": {"speculate": False}},
        "drafter": {},
        "prediction": {"prediction": {"type": "content", "content": file}},
    }
    seconds, texts = {arm: [] for arm in arms}, set()
    for arm, options in [*arms.items()] * 3:
        _, last, choices, usage = timed(server, question, max_tokens=700, **options)
        texts.add("".join(choice.delta.content or "" for choice in choices))
        seconds[arm].append(last)
        print(f"{arm}: {last:.2f} s, {usage.completion_tokens} tokens in {len(choices)} steps")
    (text,) = texts
    lines = set(file.splitlines())
    print(f"the reply repeats {len(lines.intersection(text.splitlines()))} of the file's {len(lines)} lines")
    for arm in ("drafter", "prediction"):
        print(
            f"{arm}: {statistics.median(seconds['plain']) / statistics.median(seconds[arm]):.2f} times as fast as plain"
        )


def stream(server: Server) -> None:
    llm, seconds = LLM(prefix_cache_bytes=0), Counter()
    for question in QUESTIONS[:16]:
        started = time.perf_counter()
        completion = llm.chat([{"role": "user", "content": question}], SamplingParams(temperature=0, max_tokens=128))
        seconds["generate"] += time.perf_counter() - started
        started = time.perf_counter()
        text = "".join(
            chunk.choices[0].delta.content or "" for chunk in server.chat(question, max_tokens=128, stream=True)
        )
        seconds["server"] += time.perf_counter() - started
        assert text == completion.text
    print(f"a streamed request runs at {seconds['generate'] / seconds['server']:.1%} of the engine's own speed")


def soak(server: Server, minutes: float, clients: int = 64) -> None:
    deadline, front = time.monotonic() + 60 * minutes, psutil.Process(server.process.pid)
    extras = [{}, {"speculate": False}, {"guided_regex": "The answer is [0-9]{1,4}[.]"}, {"logprobs": True}, {"n": 2}]

    def client(seed: int) -> Counter[str]:
        numbers, outcomes = random.Random(seed), Counter[str]()
        while time.monotonic() < deadline:
            question = f"{numbers.randrange(1000)}. {numbers.choice(QUESTIONS)}"
            options = {"max_tokens": numbers.randint(8, 96), "temperature": 0.7, "extra_body": numbers.choice(extras)}
            if (kind := numbers.choices(["whole", "streamed", "abandoned"], [4, 5, 1])[0]) == "whole":
                choices = server.chat(question, **options).choices
            else:
                with server.chat(question, stream=True, **options) as chunks:
                    choices = [
                        chunk.choices[0] for chunk in itertools.islice(chunks, 2 if kind == "abandoned" else None)
                    ]
            finished = sum(choice.finish_reason is not None for choice in choices) == options["extra_body"].get("n", 1)
            outcomes[kind if finished or kind == "abandoned" else "LOST"] += 1
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, seed) for seed in range(clients)]
        while time.monotonic() < deadline:
            time.sleep(60)
            print(
                "resident MB, front and engine:",
                *(p.memory_info().rss // 10**6 for p in (front, *front.children())),
                flush=True,
            )
    print(dict(sum((each.result() for each in running), Counter())))
    time.sleep(1)
    print({name: server.metric(name) for name in ("num_requests_running", "kv_cache_usage_perc")})


def screenshot(server: Server) -> None:
    with chromium() as browser:
        page = unlocked_page(browser.new_context(viewport={"width": 1000, "height": 910}), server)
        page.get_by_role("switch").check()
        ask(page, "Write a Python function that checks whether a number is prime.")
        page.locator(".verdict").wait_for(timeout=120_000)
        page.screenshot(path="docs/page.png")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (prefix, prediction, stream, soak, screenshot)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--minutes", type=float, default=10, help="for soak")
    arguments = parser.parse_args()
    name, measures["soak"] = arguments.measure, partial(soak, minutes=arguments.minutes)
    print(processor_name())
    # With no prefix cache, every arm of a comparison pays for its own prefill.
    flags = ["--prefix-cache-bytes", 0] * (name in ("prediction", "stream", "screenshot"))
    flags += ["--draft-tokens", 3] * (name == "prefix")  # a planner's trees follow the clock, and cannot be compared
    with serving(*flags) as running:
        running.chat("Count to ten.", max_tokens=8)
        measures[name](running)
