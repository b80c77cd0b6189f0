import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich import box
from rich.table import Table
from typer import Option

from foredraft.bench.prompt_sets import BUILT_IN, DEFAULT_LIMIT, prompt_sets
from foredraft.bench.results import Result, processor_name
from foredraft.cli import terminal
from foredraft.cli.options import EngineOptions, Limit, Raw, SamplingOptions
from foredraft.config import not_supported_yet
from foredraft.errors import OptionError

_PROMPTS_HELP = f"A file, or one of {', '.join(BUILT_IN)}. Repeatable. [default: {DEFAULT_LIMIT} prompts from each]"


def bench(
    options: EngineOptions,
    sampling: SamplingOptions,
    prompts: Annotated[list[str] | None, Option(help=_PROMPTS_HELP)] = None,
    limit: Limit = None,
    raw: Raw = False,
    concurrency: Annotated[str, Option(help="How many requests run together, such as 1,4,8.")] = "1",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    peer: Annotated[str | None, Option(hidden=True)] = None,
    plot: Annotated[Path | None, Option(hidden=True)] = None,
) -> None:
    """Measure drafted against plain decoding, interleaved."""
    for flag, value in (("--peer", peer), ("--plot", plot)):
        if value is not None:
            raise not_supported_yet(flag, "leave it out")
    levels = _parse_levels(concurrency)
    config, params = options.config(max_num_seqs=max(levels)), sampling.params()
    if config.max_num_seqs < max(levels):
        raise OptionError(f"--concurrency {max(levels)} is above --max-num-seqs {config.max_num_seqs}; raise that")
    sets = prompt_sets(prompts or [], limit)

    from foredraft.bench.race import Race
    from foredraft.engine.loading import load

    with terminal.holding_warnings():
        loaded = load(config)
        race = Race(loaded, params)
        encoded = [(name, race.encode(questions, max(levels), raw=raw)) for name, questions in sets]
    results: list[list[Result]] = []
    with terminal.progress_bar() as progress:
        task = progress.add_task("Warming up", total=len(sets) * len(levels))
        race.warm_up(encoded[0][1][0])
        for name, tokens in encoded:
            results.append([])
            for level in levels:
                progress.update(task, description=terminal.visible(f"{Path(name).name}, concurrency {level}"))
                results[-1].append(race.run(name, tokens, level, lambda share: progress.advance(task, share)))

    setup = {
        "model": loaded.target.spec.name,
        "weights": str(loaded.target.dtype).removeprefix("torch."),
        "drafter": loaded.drafter_name,
        "draft_tokens": race.draft_tokens,
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "verify": config.verify,
        "processor": processor_name(),
        "backend": loaded.target.ops.description,
        "threads": loaded.threads,
    }
    if as_json:
        terminal.write(json.dumps(setup | {"results": [asdict(r) for group in results for r in group]}) + "\n")
        return
    for key, setting in setup.items():
        terminal.write(f"{key.replace('_', ' ')}: {'none' if setting is None else setting}\n")
    for group in results:
        terminal.write(f"\n{group[0].prompts}, {group[0].num_prompts} prompts\n")
        terminal.console().print(_table(group))


def _parse_levels(text: str) -> list[int]:
    try:
        levels = [int(part) for part in text.split(",")]
    except ValueError:
        levels = [0]
    if min(levels) < 1:
        raise OptionError(f"--concurrency must be whole numbers of at least 1, such as 1,4,8, not {text!r}")
    return levels


def _table(results: Sequence[Result]) -> Table:
    table = Table("Concurrency", box=box.SIMPLE_HEAD, show_edge=False)
    for result in results:
        table.add_column(str(result.concurrency), justify="right", overflow="fold")

    def row(label: str, form: str, value: Callable[[Result], object]) -> None:
        values = [value(result) for result in results]
        if any(value is not None for value in values):
            table.add_row(label, *("-" if value is None else form.format(value) for value in values))

    row("Tokens/s, plain", "{:.1f}", lambda r: r.plain.tokens_per_second)
    row("Tokens/s, drafted", "{:.1f}", lambda r: r.drafted and r.drafted.tokens_per_second)
    row("Speedup", "{:.2f}x", lambda r: r.speedup)
    row("Speedup after first token", "{:.2f}x", lambda r: r.decode_speedup)
    row("First token, plain", "{:.2f} s", lambda r: r.plain.first_token_seconds)
    row("First token, drafted", "{:.2f} s", lambda r: r.drafted and r.drafted.first_token_seconds)
    row("Accept length", "{:.2f}", lambda r: r.accept_length)
    row("  without looping replies", "{:.2f}", lambda r: r.accept_length_without_loops)
    row("Looping replies", "{:.0%}", lambda r: r.looping_share)
    for index in range(max(len(result.acceptance_by_position) for result in results)):
        shares = [result.acceptance_by_position[index : index + 1] for result in results]
        table.add_row(f"Accepted at position {index + 1}", *(f"{share[0]:.1%}" if share else "-" for share in shares))
    row("Tokens equal", "{}", lambda r: {True: "yes", False: "NO", None: None}[r.tokens_equal])
    return table
