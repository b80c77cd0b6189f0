"""What an agent's turns cost, under the default flags. docs/performance.md has the figures.

python -m benchmarks.agents turns | edit [--model M]
"""

import argparse
import itertools
import json
import random
import time

from foredraft.core.processor import processor_name
from tests.support.servers import Server, serving

THINGS = ["order", "invoice", "parcel", "refund", "coupon", "ticket", "account", "address", "payment", "review"]
CHECKS = ["owner", "total", "status", "region", "source", "weight", "margin", "rating"]
STRING = {"type": "string"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "strict": True,  # or SmolLM3 writes a file between Python's triple quotes, which is no call
            "parameters": {"type": "object", "properties": dict.fromkeys(keys, STRING), "required": keys},
        },
    }
    for name, description, keys in (
        ("read_file", "Read a file.", ["path"]),
        ("write_file", "Replace the whole content of a file.", ["path", "content"]),
    )
]


def source_file(seed: int) -> str:
    """Sixty lines of Python, no two alike but for the blank ones."""
    choices = random.Random(seed)
    lines = []
    for thing, check in zip(THINGS, itertools.cycle(choices.sample(CHECKS, len(CHECKS)))):
        lines += [
            f"def check_{thing}({thing}, limit={choices.randrange(10, 900)}):",
            f'    value = {thing}.get("{check}", {choices.randrange(9)})',
            f"    if value > limit * {choices.randrange(2, 9)}:",
            f'        raise ValueError("the {check} of this {thing} is too high")',
            f"    return value + {choices.randrange(100)}",
            "",
        ]
    return "\n".join(lines)


def reading(path: str, text: str) -> list[dict[str, object]]:
    call = {"id": path, "type": "function", "function": {"name": "read_file", "arguments": json.dumps({"path": path})}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": path, "content": text}]


def turns(server: Server, num_tokens: int) -> None:
    messages = [{"role": "user", "content": "Read the checks, and say in one sentence what they do."}]
    while server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["count"] < num_tokens:
        messages += reading(f"checks_{len(messages)}.py", source_file(len(messages)))
    usages = []
    for turn in (1, 2):
        started = time.perf_counter()
        reply = server.client.chat.completions.create(model=server.model, messages=messages, tools=TOOLS, max_tokens=16)
        usages.append(reply.usage)
        print(f"turn {turn}: {reply.usage.prompt_tokens} tokens, {time.perf_counter() - started:.1f} s", flush=True)
        messages += [reply.choices[0].message.to_dict(), {"role": "user", "content": "Which of them is the strictest?"}]
    print(f"cached: {usages[1].prompt_tokens_details.cached_tokens / usages[0].prompt_tokens:.1%} of the first prompt")


def edit(server: Server) -> None:
    text = source_file(0)
    task = "Call write_file with the whole of checks.py, changing only ValueError to RangeError everywhere."
    messages = [{"role": "user", "content": "Read checks.py."}, *reading("checks.py", text)]
    messages.append({"role": "user", "content": task})
    rates = []
    replies = set()
    for turn, speculate in enumerate((True, False, True)):
        options = {"speculate": speculate, "cache_salt": str(turn)}  # so that no turn learns from another
        arrivals = []
        arguments = ""
        for chunk in server.client.chat.completions.create(
            model=server.model,
            messages=messages,
            tools=TOOLS,
            temperature=0,
            max_tokens=1200,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=options,
        ):
            for call in (chunk.choices[0].delta.tool_calls or ()) if chunk.choices else ():
                arguments += call.function.arguments or ""
                arrivals.append(time.perf_counter())
        replies.add(arguments)
        rates.append(chunk.usage.completion_tokens / (arrivals[-1] - arrivals[0]))
        print(f"speculate={speculate}: {chunk.usage.completion_tokens} tokens at {rates[-1]:.1f} a second", flush=True)
    (arguments,) = replies
    written = json.loads(arguments)["content"]
    print(f"{len(written.splitlines())} lines, as asked: {written.strip() == text.replace('Value', 'Range').strip()}")
    print(f"times plain: {rates[0] / rates[1]:.2f} and {rates[2] / rates[1]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["turns", "edit"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--tokens", type=int, default=16_000, help="for turns")
    given = parser.parse_args()
    print(processor_name())
    with serving(given.model, "--reasoning", "off") as running:
        running.client = running.client.with_options(timeout=3600)
        turns(running, given.tokens) if given.measure == "turns" else edit(running)
