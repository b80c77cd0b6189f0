"""Accept lengths of drafters, replayed on the same greedy replies. docs/fitting.md has the figures.

python -m benchmarks.accept_length --prompts FILE [FILE ...] [--drafters bundled ngram bundled+table] [--rows 8]
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from foredraft.adapt.fitting import taps_for
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.cache.model import ModelCache
from foredraft.checkpoints.lora.opening import open_target
from foredraft.core.batch import Batch, Draft, Span, chain_parents, pages_for
from foredraft.core.cache_entries import digest
from foredraft.core.config import DEFAULT_MODEL, EngineConfig
from foredraft.core.positions import TEXT_ONLY
from foredraft.drafters.protocol import Drafter, DraftQuery, Lesson
from foredraft.drafters.selection import select_drafters
from foredraft.drafters.shelf import Shelf
from foredraft.drafters.table import TableDrafter
from foredraft.engine.loading import Loaded, load_target
from foredraft.engine.planning.candidates import merge
from foredraft.engine.planning.trust import Trust
from foredraft.engine.prompts import encode_prompts
from foredraft.engine.replay import GREEDY, Transcriber, Transcript, replay
from foredraft.ops.protocol import Floats
from foredraft.prompts import Prompt
from foredraft.sampling.draw import Rules
from foredraft.sampling.sampler import Sampler
from foredraft.sampling.verify import Walk

_LEAST_CHANCE = 0.01
_NUM_SERVED = 100


def load_drafters(loaded: Loaded, names: str) -> Sequence[Drafter]:
    config = replace(loaded.config, drafter=names.split("+"))
    shelf = Shelf.of(loaded.target, loaded.tokenizer) if names == "auto" else None
    selection = select_drafters(config, open_target(config), loaded.target.spec, shelf=shelf)
    return loaded.with_drafters(selection, check_fit=names == "auto").drafters


def record(
    loaded: Loaded, prompts: Sequence[Prompt], taps: Sequence[int], max_tokens: int, folder: Path | None
) -> list[Transcript]:
    transcriber = Transcriber(loaded.target, loaded.tokenizer, loaded.limits(), taps)
    encoded = encode_prompts(transcriber.engine, prompts)
    if any(prompt.see() is not TEXT_ONLY for prompt in encoded):
        raise SystemExit("a prompt holds an image, and a replay is for text alone")
    tokens = [prompt.tokens for prompt in encoded]
    texts = [prompt.messages for prompt in prompts]  # not the tokens, as a template may write the date
    config = loaded.config
    path = folder and folder / f"{digest([config.model, config.weights, config.reasoning, texts, taps, max_tokens])}.pt"
    if path and path.exists():
        return [Transcript(**fields) for fields in torch.load(path, weights_only=True)]
    transcripts = [replace(each, states=each.states.bfloat16()) for each in transcriber.answer(tokens, max_tokens)]
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save([{k: v for k, v in asdict(each).items() if k != "timeline"} for each in transcripts], path)
    return transcripts


def reply_logits(loaded: Loaded, transcript: Transcript) -> Floats:
    """A row for each of the reply's tokens as the anchor."""
    target = loaded.target
    last = transcript.states[transcript.num_prompt_tokens :, transcript.taps.index(target.spec.num_layers)]
    return target.logits(last.float().to(target.ops.device)).numpy()


def teach(tables: Sequence[TableDrafter], committed: Sequence[int], gained: list[int], logits: Floats) -> None:
    """A replay has no rejected rows, so a table learns less here than it does in the engine."""
    walk = Walk(Rules(GREEDY, 0), committed, Draft.chain(gained[:-1]), 0)
    walk.nodes += range(len(gained) - 1)
    walk.tokens += gained
    for table in tables:
        table.learn([Lesson(b"", walk)], logits[: len(gained)])


def tables_among(drafters: Iterable[Drafter]) -> list[TableDrafter]:
    return [drafter for drafter in drafters if isinstance(drafter, TableDrafter)]


@contextmanager
def forgetting(tables: Sequence[TableDrafter]) -> Iterator[None]:
    """No measured reply may teach another."""
    before = [bytes(table.contexts.memory) for table in tables]
    yield
    for table, memory in zip(tables, before, strict=True):
        table.contexts.memory[:] = memory


def steps_through(loaded: Loaded, transcript: Transcript, drafters: Sequence[Drafter], trust: Trust, rows: int) -> int:
    """As the planner would draft if a pass always had that many rows: the anchor, and the likeliest nodes."""
    ops = loaded.target.ops
    sampler = Sampler(ops, loaded.target.spec.vocab_size, coupled=True)
    tokens = transcript.tokens
    pages = list(range(pages_for(len(tokens) + rows)))
    caches = [ModelCache(ops, drafter.cache_shape, len(pages), 1) for drafter in drafters]
    tables = tables_among(drafters)
    logits = reply_logits(loaded, transcript) if tables else np.empty((0, 0), np.float32)
    num_read = num_steps = 0
    anchor = transcript.num_prompt_tokens
    while anchor < len(tokens) - 1:
        span = Span(0, tokens[num_read:anchor], chain_parents(anchor - num_read), num_read, pages)
        drafts = []
        for drafter, cache in zip(drafters, caches, strict=True):
            states = transcript.states[num_read:anchor, [transcript.taps.index(tap) for tap in drafter.taps]]
            features = states.flatten(1).float().to(ops.device) if drafter.taps else None
            drafter.observe(Batch.of([span]), features, cache)
            depth = min(drafter.max_depth, rows - 1)
            query = DraftQuery(0, tokens[: anchor + 1], pages, depth, Rules(GREEDY, 0), least_chance=_LEAST_CHANCE)
            drafts += drafter.propose([query], cache, sampler)
        root = merge(drafts)
        verified = sorted(trust.rate(root, 0, _LEAST_CHANCE), key=lambda node: -node.chance)[: rows - 1]
        gain = 1
        node = root
        while anchor + gain < len(tokens) - 1 and (node := node.children.get(tokens[anchor + gain])) in verified:
            gain += 1
        gained = tokens[anchor + 1 : anchor + 1 + gain]
        trust.learn(root, gained)
        teach(tables, tokens[: anchor + 1], gained, logits[anchor - transcript.num_prompt_tokens :])
        num_read = anchor
        anchor += gain
        num_steps += 1
    for drafter in drafters:
        drafter.release(0)
    return num_steps


def replay_trees(loaded: Loaded, transcripts: Sequence[Transcript], drafters: Sequence[Drafter], rows: int) -> float:
    trust = Trust()
    num_steps = 0
    for transcript in transcripts:
        with forgetting(tables_among(drafters)):
            num_steps += steps_through(loaded, transcript, drafters, trust, rows)
    return sum(len(each.tokens) - each.num_prompt_tokens - 1 for each in transcripts) / num_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--reasoning", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--prompts", nargs="+", required=True, help="files, or built-in sets")
    parser.add_argument("--drafters", nargs="+", default=["bundled", "ngram"], help="a + merges trees")
    parser.add_argument("--draft-tokens", type=int, default=7, help="of a chain, from the first drafter alone")
    parser.add_argument("--rows", type=int, help="of a pass that verifies a tree, in the chain's place")
    parser.add_argument("--limit", type=int, default=32, help="prompts of each file")
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--replies", type=Path, help="a folder that keeps the replies for the next time")
    parser.add_argument("--served", help="a file of other prompts, whose replies the table learns from first")
    args = parser.parse_args()

    sets = prompt_sets(args.prompts, args.limit)
    config = EngineConfig(args.model, "none", weights=args.weights, reasoning=args.reasoning, threads=args.threads)
    loaded, _ = load_target(config)
    named = {names: load_drafters(loaded, names) for names in args.drafters}
    taps = {tap for drafters in named.values() for drafter in drafters for tap in drafter.taps}
    taps.update(taps_for(loaded.target.spec))  # so that the replies serve a drafter that is made later
    taps.add(loaded.target.spec.num_layers)  # it gives the logits
    for _, prompts in prompt_sets([args.served], _NUM_SERVED) if args.served else ():
        tables = tables_among(drafter for drafters in named.values() for drafter in drafters)
        for served in record(loaded, prompts, sorted(taps), args.max_tokens, args.replies):
            first = served.num_prompt_tokens + 1
            teach(tables, served.tokens[:first], served.tokens[first:], reply_logits(loaded, served))
    for name, prompts in sets:
        transcripts = record(loaded, prompts, sorted(taps), args.max_tokens, args.replies)
        kept = [transcript for transcript in transcripts if not transcript.looped]
        print(f"{name}\n  {len(transcripts) - len(kept)} of {len(transcripts)} replies looped, and are left out")
        for names, drafters in named.items() if kept else ():
            if args.rows:
                accept_length = replay_trees(loaded, kept, drafters, args.rows)
            else:
                widened = [replace(each, states=each.states.float()) for each in kept]
                accept_length = replay(loaded.target, widened, drafters[0], args.draft_tokens).tokens_per_step
            print(f"  {names}: {accept_length:.3f}", flush=True)


if __name__ == "__main__":
    main()
