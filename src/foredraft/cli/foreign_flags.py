"""The flags of vLLM, SGLang and llama.cpp, and what to write here instead."""

import itertools
import os
import re
from collections.abc import Collection, Sequence

from foredraft.core.errors import OptionError

_PATH_OR_HUB_ID = re.compile(r"[.~/].*|[\w.-]+/[\w./-]*")

# By our flag: the others' names for it, and what differs.
_COUNTERPARTS = {
    "--drafter": (
        "--spec-method --speculative-config -sc --speculative-algorithm --speculative-algo --spec-type --spec-model "
        "--speculative-model --speculative-draft-model-path --speculative-draft-model -md --model-draft "
        "--spec-draft-model -hfd --hf-repo-draft",
        " with a hub id, a folder, mtp, table or ngram, from which the method follows",
    ),
    "--draft-tokens": (
        "--spec-tokens --num-speculative-tokens --speculative-num-draft-tokens --speculative-num-steps "
        "--spec-draft-n-max --draft-max --draft --speculative-adaptive --enable-adaptive-verification "
        "--num-speculative-tokens-per-batch-size --speculative-eagle-topk --spec-draft-p-min --draft-p-min",
        " N (without the anchor, which SGLang counts), or leave it at auto, which adapts",
    ),
    "--model": ("--model-path -m -hf --hf-repo", " with a hub id or a model's folder"),
    "--lora": (
        "--enable-lora --lora-modules --lora-paths --lora-scaled --max-lora-rank --max-loras",
        " with one adapter's folder, hub id or GGUF, which then serves every request at its own scale",
    ),
    "--mmproj": ("-mm --no-mmproj --mmproj-auto --no-mmproj-auto", " with a file, auto or none"),
    "--weights": ("--dtype --quantization -q", ""),
    "--backend": ("--device -ngl --gpu-layers --n-gpu-layers", ""),
    "--max-model-len": ("--context-length -c --ctx-size", ""),
    "--max-num-seqs": ("--max-running-requests -np --parallel", ""),
    "--max-num-batched-tokens": ("--chunked-prefill-size -b --batch-size -ub --ubatch-size", ""),
    "--kv-cache-memory-bytes": ("--gpu-memory-utilization --mem-fraction-static --max-total-tokens", ", in bytes"),
    "--kv-cache-dtype": (
        "-ctk -ctv --cache-type-k --cache-type-v",
        " int8 in place of q8_0, which holds for keys and values, or leave it at auto",
    ),
    "--prefix-cache-bytes": (
        "--enable-prefix-caching --no-enable-prefix-caching --disable-radix-cache --cache-ram",
        " (the cache is on unless that is 0)",
    ),
    "--tensor-parallel-size": ("-tp --tp --tp-size", ""),
    "--replicas": ("-dp --dp --dp-size --data-parallel-size", ""),
    "--served-model-name": ("-a --alias", ""),
    "--threads": ("-t", ""),
    "--max-tokens": ("-n --predict --n-predict", ""),
    "--temperature": ("--temp", ""),
    "--repetition-penalty": ("--repeat-penalty", ""),
    "--stop": ("-r --reverse-prompt", ""),
    "--seed": ("-s", ""),
    "--system": ("-sys -sysf --system-prompt-file", " with the text itself"),
    "--schema": ("-j -jf --json-schema-file --guided-json --format", " with a file of a JSON schema, or its text"),
    "--regex": ("--guided-regex", ""),
    "--choice": ("--guided-choice --choices", ", once for each"),
    "--grammar": ("--grammar-file --guided-grammar", " with a file of GBNF or Lark, or its text"),
    "--logprobs": ("--n-probs --top-logprobs", ""),
    "--thinking-token-budget": ("--reasoning-budget", ""),
    "--chat-template-kwargs": ("--default-chat-template-kwargs", ""),
}
_OURS = {theirs: ours for ours, (names, _) in _COUNTERPARTS.items() for theirs in names.split()}


def advice(arguments: Sequence[str], own_flags: Collection[str]) -> str | None:
    """The parser would read -md as -m -d, so this looks at whole words."""
    for argument in arguments:
        name = argument.partition("=")[0]
        ours = _OURS.get(name.partition(".")[0].replace("_", "-"))  # vLLM takes underscores, and keys after a dot
        if ours is not None and ours in own_flags:
            return f"{name} is another engine's flag; here, use {ours}{_COUNTERPARTS[ours][1]}"
    return None


def check_keys(arguments: Sequence[str]) -> None:
    """vLLM takes `--api-key A B`. Here B would be the model, and so be sent to the hub and quoted in an error."""
    for index, argument in enumerate(arguments):
        name, joined, _ = argument.partition("=")
        if name != "--api-key":
            continue
        after = itertools.takewhile(lambda word: not word.startswith("-"), arguments[index + (1 if joined else 2) :])
        if not all(_PATH_OR_HUB_ID.fullmatch(word) or os.path.exists(word) for word in after):
            raise OptionError("write --api-key before each key; if the word after the key is the model, use --model")
