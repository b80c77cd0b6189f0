"""`bench` without a peer: drafted against plain decoding."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.table import Table

from foredraft.bench.bandwidth import measure_bandwidth
from foredraft.bench.race import Race
from foredraft.bench.results import Result, StepProfile
from foredraft.cli import display, terminal
from foredraft.cli.tables import ResultsTable, plot_results, show_results
from foredraft.core.config import EngineConfig
from foredraft.core.processor import processor_name
from foredraft.core.request import SamplingParams
from foredraft.engine.loading import load
from foredraft.engine.stopwatch import PARTS
from foredraft.ops import create_ops
from foredraft.ops.formats import Format
from foredraft.ops.reference import TorchOps
from foredraft.prompts import Prompt
from foredraft.server.records import sampling_params

_SHOWN_POSITIONS = 15
_DTYPE_NAMES = {Format.FP32: "float32", Format.BF16: "bfloat16", Format.FP16: "float16", Format.FP8: "float8_e4m3fn"}


def race_drafted(
    config: EngineConfig,
    params: SamplingParams,
    sets: Sequence[tuple[str, list[Prompt]]],
    levels: Sequence[int],
    *,
    raw: bool,
    as_json: bool,
    plot: Path | None,
) -> None:
    with terminal.loading():
        loaded = load(config)
        race = Race(loaded, params)
        encoded = []
        for name, questions in sets:
            own = [sampling_params(question, race.params, "bench") for question in questions]
            encoded.append((name, race.encode(questions, max(levels), raw=raw, params=own), own))
    results: list[list[Result]] = []
    with display.progress_bar() as progress:
        task = progress.add_task("Warming up", total=len(sets) * len(levels))
        backend = "torch" if type(loaded.target.ops) is TorchOps else config.backend  # which spares a second warning
        race.bandwidth = measure_bandwidth(create_ops(backend, loaded.threads))  # whose memory goes with it
        race.warm_up(encoded[0][1][0])
        for name, tokens, own in encoded:
            results.append([])
            for level in levels:
                progress.update(task, description=terminal.visible(f"{Path(name).name}, concurrency {level}"))
                if loaded.target.ops.description.startswith("cuda"):  # compiling and capturing new sizes is not timed
                    race.run(name, tokens, level, params=own)
                results[-1].append(race.run(name, tokens, level, partial(progress.advance, task), params=own))

    setup = {
        "model": loaded.target.spec.name,
        "weights": "int4"
        if config.weights == "int4"
        else _DTYPE_NAMES.get(loaded.target.format, str(loaded.target.format)),
        "kv_cache_dtype": config.kv_cache_dtype,
        "drafter": loaded.drafter_name,
        "draft_tokens": race.draft_tokens,
        "max_tokens": params.max_tokens,
        "temperature": race.params.temperature,
        "verify": config.verify,
        "processor": processor_name(),
        "backend": loaded.target.ops.description,
        "threads": loaded.threads,
        "bandwidth_gb_per_second": round(race.bandwidth / 1e9, 1),
    }
    show_results(setup, results, _table, as_json)
    if plot is not None:
        plot_results(plot, setup, results, {"plain": "plain", **({"drafted": "drafted"} if loaded.drafters else {})})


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
    def row(label: str, form: str, value: Callable[[StepProfile], float | None]) -> None:
        table.add_figure(label, form, lambda r: (speed := getattr(r, side)) and speed.step and value(speed.step))

    def part(name: str) -> None:
        row(f"  {name}", "{:.2f} ms", lambda step: step.milliseconds[name])

    row(f"A step, {side}", "{:.1f} ms", lambda step: sum(step.milliseconds.values()))
    for name in PARTS[side == "plain" :]:
        part(name)
    row("  outside the kernels", "{:.2f} ms", lambda step: step.python_milliseconds)
    row("  rows", "{:.1f}", lambda step: step.rows)
    row("  share of bandwidth", "{:.0%}", lambda step: step.bandwidth_share)
