import json
import math
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from foredraft.cli import terminal
from foredraft.cli.options import ModelArgument, Raw, TargetOptions
from foredraft.core.cache_entries import CacheEntry, Kind
from foredraft.core.config import DRAFTER_KEYWORDS, check_choice, check_count, flag, lasting
from foredraft.core.errors import OptionError

_REPLIES_AT_ONCE = 64
_NOTE_SECONDS = 60


def train(
    options: TargetOptions,
    name: ModelArgument = None,
    out: Annotated[
        Path | None,
        Option(help="The drafter's folder: new, empty, or a run's to resume. [default: in the cache]"),
    ] = None,
    run_folder: Annotated[
        Path | None, Option(help="For what resuming needs, prompts and replies too. [default: OUT.training]")
    ] = None,
    prompts: Annotated[
        list[Path] | None, Option(help="A file of prompts. Repeatable. [default: built-in maths, code and chat]")
    ] = None,
    raw: Raw = False,
    minutes: Annotated[float, Option(help="The whole run's time, over all resumptions.")] = 60,
    method: Annotated[
        str | None, Option(help="dspark, dflash or dflash2. [default: dspark, or that of --init]")
    ] = None,
    init: Annotated[
        str | None, Option(help="A drafter to go on from: a hub id, a folder, bundled or none. [default: bundled]")
    ] = None,
    format: Annotated[str, Option(help="z-lab or speculators.")] = "z-lab",
    draft_weights: Annotated[str, Option(help="To store: bf16, fp32, or int8, which only Foredraft reads.")] = "bf16",
    max_disk_bytes: Annotated[int | None, Option(help="[default: room for a million tokens of replies]")] = None,
    verbose: Annotated[bool, Option("--verbose", help="Write the progress once a minute, as a log wants it.")] = False,
) -> None:
    """Train a drafter on the target's own replies, which --drafter auto then finds. The same command resumes a run.

    Here --max-model-len is 2,304 by default, and --max-num-seqs 64.
    """
    import psutil

    started = time.monotonic() - min(10, time.time() - psutil.Process().create_time())  # imports take a while
    if method is not None:
        check_choice("method", method, ["dspark", "dflash", "dflash2"])
    check_choice("format", format, ["z-lab", "speculators"])
    check_choice("draft_weights", draft_weights, ["auto", "bf16", "fp32", *["int8"] * (format == "z-lab")])
    if max_disk_bytes is not None:
        check_count("max_disk_bytes", max_disk_bytes)
    if not (minutes > 0 and math.isfinite(minutes)):
        raise OptionError(f"--minutes must be above 0, not {minutes:g}")
    if init == "":
        raise OptionError("--init is empty; name a drafter, or leave it out")
    if raw and (options.reasoning != "auto" or options.chat_template_kwargs is not None):
        raise OptionError("--reasoning and --chat-template-kwargs need the chat template; leave them or --raw out")
    options = options.with_model(name)
    config = options.config(drafter="none", max_num_seqs=_REPLIES_AT_ONCE)

    from foredraft.train.folder import RunFolder
    from foredraft.train.old_prompts import pool_for_run
    from foredraft.train.prompt_pool import BUILT_IN

    pool = pool_for_run(prompts or BUILT_IN, RunFolder(out, run_folder).record if out else {}, raw=raw)
    entry = None
    if out is None:
        command: list[object] = [lasting(config.model), config.lora and lasting(config.lora), config.weights]
        command += [config.kv_cache_dtype, config.reasoning, options.chat_template_kwargs]
        command += [method, init and lasting(init, DRAFTER_KEYWORDS), format, raw, pool.digest]
        entry = CacheEntry(Kind.DRAFTER, ["trained", *command], config.model, "trained, with its run")
        entry.use()
        out = entry.path / "drafter"

    with terminal.loading():
        from foredraft.cli import display
        from foredraft.core.memory import format_bytes, keep_heap
        from foredraft.train.budget import Times
        from foredraft.train.run import Job, Run

    chosen = {"model": options.model} | {k: v for k, v in asdict(options).items() if v != getattr(TargetOptions, k)}
    chosen |= {
        "minutes": f"{minutes:g}",
        "method": method,
        "init": init,
        "format": format,
        "draft_weights": draft_weights,
        "max_disk_bytes": max_disk_bytes,
        "prompts": prompts,
        "raw": raw,
    }
    precision = "bf16" if draft_weights == "auto" else draft_weights
    ancestor = None if init == "none" else init or "auto"
    with terminal.loading():
        run = Run(config, pool, Job(out, method, ancestor, raw, format, precision, max_disk_bytes, run_folder, chosen))
    try:
        if entry:
            entry.create()
    except OSError as error:
        raise OptionError(f"the cache cannot be written ({error}); give --out a folder for the drafter") from error
    keep_heap()
    left_out = f" ({pool.num_left_out:,} more do not fit in memory)" * bool(pool.num_left_out)
    announcement = (
        f"Training on {len(pool.learned):,} prompts{left_out}, with {len(pool.held_out)} held out, "
        f"on {run.ops.device}. It takes at most {format_bytes(run.disk_bytes)} of disk "
        f"and {format_bytes(run.memory_bytes)} of memory. The run is kept in {run.home}."
    )
    progress = display.progress_bar()
    noted_at: float | None = None
    task = progress.add_task("", total=1)

    def report(share: float, activity: str) -> None:
        nonlocal noted_at
        if noted_at is None:  # not before, so that a refusal is the only line
            terminal.note(announcement)
            progress.start()
            noted_at = time.monotonic()
        progress.update(task, completed=share, description=activity)
        if verbose and time.monotonic() > noted_at + _NOTE_SECONDS:
            terminal.note(f"{share:.0%} {activity}")
            noted_at = time.monotonic()

    try:
        results = run.train(Times.of(minutes * 60, time.monotonic() - started), report)
    except KeyboardInterrupt:
        terminal.note("Interrupted. The same command resumes the run.")
        raise
    finally:
        if progress.live.is_started:
            progress.stop()
    use = shlex.join(["foredraft", "serve", options.model])
    try:
        run.remember()
        place = f"The drafter is in {out}, where --drafter auto finds it for this model."
    except OSError:
        place = f"The drafter is in {out}."
        entry = None
    if not entry:
        use += f" --drafter {shlex.quote(str(out.absolute()))}"
    use += "".join(f" --lora {shlex.quote(name)}" for name in options.lora or ())
    use += f" --weights {options.weights}" * (options.weights != "auto")
    for option, value in run.templating.items():
        if value:
            use += f" {flag(option)} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
    kept = f"{run.home} holds the prompts and replies; delete it when you no longer want to go on from it."
    terminal.write("\n".join([*results, kept, f"{place} Use it with:", f"  {use}\n"]))
