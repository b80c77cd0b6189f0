from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Option

from foredraft.bench.peer import Endpoint
from foredraft.bench.plot import check_plot
from foredraft.bench.prompt_sets import BUILT_IN, DEFAULT_LIMIT, prompt_sets
from foredraft.bench.results import Result, StepProfile, processor_name
from foredraft.cli import terminal
from foredraft.cli.options import EngineOptions, Limit, Raw, SamplingOptions
from foredraft.cli.peer import race_peer
from foredraft.cli.tables import ResultsTable, plot_results, show_results
from foredraft.errors import OptionError

_SHOWN_POSITIONS = 15
_PROMPTS_HELP = f"A file, or one of {', '.join(BUILT_IN)}. Repeatable. [default: {DEFAULT_LIMIT} prompts from each]"


def bench(
    options: EngineOptions,
    sampling: SamplingOptions,
    prompts: Annotated[list[str] | None, Option(help=_PROMPTS_HELP)] = None,
    limit: Limit = None,
    raw: Raw = False,
    concurrency: Annotated[str, Option(help="How many requests run together, such as 1,4,8.")] = "1",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    peer: Annotated[
        list[str] | None, Option(help="An OpenAI-compatible server's URL. Repeat it to race the fastest of several.")
    ] = None,
    peer_model: Annotated[str | None, Option(help="[default: the peer's first]")] = None,
    peer_api_key: Annotated[str | None, Option(help="If the peer asks for one.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the tokens per second to a .png, .svg or .pdf file.")] = None,
) -> None:
    """Measure drafted against plain decoding, or our server against a peer, interleaved."""
    if plot is not None:
        check_plot(plot)
    if not peer and (peer_model, peer_api_key) != (None, None):
        raise OptionError("--peer-model and --peer-api-key describe a peer; add --peer")
    levels = _parse_levels(concurrency)
    config, params = options.config(max_num_seqs=max(levels)), sampling.params()
    if config.max_num_seqs < max(levels):
        raise OptionError(f"--concurrency {max(levels)} is above --max-num-seqs {config.max_num_seqs}; raise that")
    sets = prompt_sets(prompts or [], limit)
    if peer:
        peers = [Endpoint(url, peer_model, peer_api_key) for url in peer]
        race_peer(peers, config, params, sets, levels, raw=raw, as_json=as_json, plot=plot)
        return

    from foredraft.bench.bandwidth import measure_bandwidth
    from foredraft.bench.race import Race
    from foredraft.engine.loading import load
    from foredraft.ops import create_ops

    with terminal.holding_warnings():
        loaded = load(config)
        race = Race(loaded, params)
        encoded = [(name, race.encode(questions, max(levels), raw=raw)) for name, questions in sets]
    results: list[list[Result]] = []
    with terminal.progress_bar() as progress:
        task = progress.add_task("Warming up", total=len(sets) * len(levels))
        race.bandwidth = measure_bandwidth(create_ops(config.backend, loaded.threads))  # whose memory goes with it
        race.warm_up(encoded[0][1][0])
        for name, tokens in encoded:
            results.append([])
            for level in levels:
                progress.update(task, description=terminal.visible(f"{Path(name).name}, concurrency {level}"))
                if (
                    loaded.target.ops.num_first_runs
                ):  # a GPU records a graph for each new size, which is not to be timed
                    race.run(name, tokens, level)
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
        "bandwidth_gb_per_second": round(race.bandwidth / 1e9, 1),
    }
    show_results(setup, results, _table, as_json)
    if plot is not None:
        plot_results(plot, setup, results, {"plain": "plain", **({"drafted": "drafted"} if loaded.drafters else {})})


def _parse_levels(text: str) -> list[int]:
    try:
        levels = [int(part) for part in text.split(",")]
    except ValueError:
        levels = [0]
    if min(levels) < 1:
        raise OptionError(f"--concurrency must be whole numbers of at least 1, such as 1,4,8, not {text!r}")
    return levels


def _table(results: Sequence[Result]) -> Table:
    table = ResultsTable(results)
    row = table.add_figure
    row("Tokens/s, plain", "{:.1f}", lambda r: r.plain.tokens_per_second)
    row("Tokens/s, drafted", "{:.1f}", lambda r: r.drafted and r.drafted.tokens_per_second)
    row("Speedup", "{:.2f}x", lambda r: r.speedup)
    row("Speedup after first token", "{:.2f}x", lambda r: r.decode_speedup)
    row("First token, plain", "{:.2f} s", lambda r: r.plain.first_token_seconds)
    row("First token, drafted", "{:.2f} s", lambda r: r.drafted and r.drafted.first_token_seconds)
    row("Accept length", "{:.2f}", lambda r: r.accept_length)
    row("  without looping replies", "{:.2f}", lambda r: r.accept_length_without_loops)
    row("Looping replies", "{:.0%}", lambda r: r.looping_share)
    for index in range(min(_SHOWN_POSITIONS, max(len(result.acceptance_by_position) for result in results))):
        shares = [result.acceptance_by_position[index : index + 1] for result in results]
        table.add_row(f"Accepted at position {index + 1}", *(f"{share[0]:.1%}" if share else "-" for share in shares))
    row("Tokens equal", "{}", lambda r: {True: "yes", False: "NO", None: None}[r.tokens_equal])
    for side in ("plain", "drafted"):
        _add_step(table, side)
    return table


def _add_step(table: ResultsTable, side: str) -> None:
    def row(label: str, form: str, value: Callable[[StepProfile], float]) -> None:
        table.add_figure(label, form, lambda r: (speed := getattr(r, side)) and speed.step and value(speed.step))

    def part(name: str) -> None:
        row(f"  {name}", "{:.2f} ms", lambda step: step.milliseconds[name])

    row(f"A step, {side}", "{:.1f} ms", lambda step: sum(step.milliseconds.values()))
    for name in ("draft", "target", "sampling", "python")[side == "plain" :]:
        part(name)
    row("  rows", "{:.1f}", lambda step: step.rows)
    row("  share of bandwidth", "{:.0%}", lambda step: step.bandwidth_share)
