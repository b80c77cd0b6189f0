"""`bench --peer`."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from rich.table import Table

from foredraft.bench.peer import Endpoint, PeerRace, PeerResult
from foredraft.checkpoints.generation_config import sampling_defaults
from foredraft.checkpoints.lora.opening import open_target
from foredraft.cli import display, terminal
from foredraft.cli.tables import ResultsTable, plot_results, show_results
from foredraft.core.config import EngineConfig, flag
from foredraft.core.processor import processor_name
from foredraft.core.request import SamplingParams
from foredraft.prompts import Prompt
from foredraft.server.embedded import embedded_server
from foredraft.server.records import sampling_params


def race_peer(
    peers: Sequence[Endpoint],
    config: EngineConfig,
    params: SamplingParams,
    sets: Sequence[tuple[str, Sequence[Prompt]]],
    levels: Sequence[int],
    *,
    raw: bool,
    as_json: bool,
    plot: Path | None,
) -> None:
    with ExitStack() as stack:
        with terminal.loading():
            model_defaults = sampling_defaults(open_target(config))
            params = params.with_defaults(model_defaults)
            questions = [(name, [(p, sampling_params(p, params, "bench")) for p in prompts]) for name, prompts in sets]
            server = stack.enter_context(embedded_server(serve_arguments(config)))
        progress = stack.enter_context(display.progress_bar())
        for line in server.log:
            terminal.note(line)
        task = progress.add_task("Warming up", total=len(sets) * len(levels))
        ours = Endpoint(server.url, api_key=server.api_key)
        for endpoint in (ours, *peers):
            endpoint.own_defaults = model_defaults.keys()
        for peer in peers:
            peer.template_variables = _template_variables(config)
        race = PeerRace(ours, peers, raw=raw)
        race.warm_up(params)
        results = []
        for name, prompts in questions:
            progress.update(task, description=terminal.visible(Path(name).name))
            results.append(
                [race.run(name, prompts, level, lambda share: progress.advance(task, share)) for level in levels]
            )
    setup: dict[str, object] = {
        "model": str(config.model),
        "peer": " ".join(peer.url for peer in peers),
        "peer_model": peers[0].model,
        "max_tokens": params.max_tokens,
    }
    setup |= {"temperature": params.temperature, "processor": processor_name()}
    show_results(setup, results, _table, as_json)
    if plot is not None:
        plot_results(plot, setup, results, {"peer": "peer", "foredraft": "Foredraft"})


def serve_arguments(config: EngineConfig) -> list[str]:
    """The flags that give our server this config, with no prefix cache."""
    options = asdict(replace(config, drafter=None, prefix_cache_bytes=0))
    del options["idle_learning"], options["keep_learned"]  # switches, which a benchmark leaves off
    options["chat_template_kwargs"] = json.dumps(config.chat_template_kwargs) if config.chat_template_kwargs else None
    arguments = [f"{flag(option)}={value}" for option, value in options.items() if value is not None]
    return arguments + [f"--drafter={name}" for name in config.drafter_names]


def _template_variables(config: EngineConfig) -> dict[str, object]:
    switch = {} if config.reasoning == "auto" else {"enable_thinking": config.reasoning == "on"}
    return {**switch, **(config.chat_template_kwargs or {})}


def _table(results: Sequence[PeerResult]) -> Table:
    table = ResultsTable(results)
    row = table.add_figure
    row("Tokens/s, Foredraft", "{:.1f}", lambda r: r.foredraft.tokens_per_second)
    row("Tokens/s, peer", "{:.1f}", lambda r: r.peer.tokens_per_second)
    row("Speedup", "{:.2f}x", lambda r: r.speedup)
    row("  without looping replies", "{:.2f}x", lambda r: r.speedup_without_loops)
    row("Looping replies", "{:.0%}", lambda r: r.looping_share)
    row("A reply's tokens/s, Foredraft", "{:.1f}", lambda r: r.foredraft.decode_tokens_per_second)
    row("A reply's tokens/s, peer", "{:.1f}", lambda r: r.peer.decode_tokens_per_second)
    row("First token, Foredraft", "{:.2f} s", lambda r: r.foredraft.first_token_seconds)
    row("First token, peer", "{:.2f} s", lambda r: r.peer.first_token_seconds)
    row("Equal texts", "{:.0%}", lambda r: r.equal_text_share)
    row("Fastest peer", "{}", lambda r: r.peer_url)
    return table
