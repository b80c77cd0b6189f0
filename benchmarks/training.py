"""The trainer's speed, its drafter's calibration and blends, and designs of at most 32 MB, on the run in RUN.

python -m benchmarks.training speed RUN
python -m benchmarks.training calibration RUN
python -m benchmarks.training blends RUN
python -m benchmarks.training designs RUN OUT [--seconds 240]
python -m benchmarks.training race RUN OUT [--seconds 90]
"""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from foredraft.adapt.descent import evaluation, examples, initial, objective
from foredraft.adapt.descent.arithmetic import TrainingOps
from foredraft.adapt.descent.optimizer import Soap
from foredraft.adapt.descent.parameters import Parameters, Start
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.descent.student import guess
from foredraft.adapt.samples import SampleStore, load_group, load_groups, read_note
from foredraft.core.config import PRECISION_CHOICES, EngineConfig
from foredraft.core.memory import keep_heap
from foredraft.core.processor import processor_name
from foredraft.engine.loading import load_target
from foredraft.engine.prompts import encode_prompts
from foredraft.ops.device import HOST
from foredraft.train import blending, export
from foredraft.train.design import Design, taps_for
from foredraft.train.folder import RunFolder
from foredraft.train.learning import Learner, Progress
from foredraft.train.prompt_pool import BUILT_IN, PromptPool
from foredraft.train.speed import measure_speeds

DESIGNS = {
    "default": (Recipe(), torch.int8),
    "high-rank": (Recipe(rank=256, max_draft_vocab_size=8192, mlp_ratio=0.7), torch.int8),
    "wide-mlp": (Recipe(rank=64, mlp_ratio=2.67), torch.int8),
    "all-tokens": (Recipe(max_draft_vocab_size=2**20), torch.int8),
    "bf16": (Recipe(rank=32, max_draft_vocab_size=4096, attention_ratio=0.53, mlp_ratio=0.6), torch.bfloat16),
}
DRAFT_TOKENS = 5
CALIBRATION_BINS = 5
SQUARE_SIZE = 1536


class Bench:
    def __init__(self, run: Path, threads: int | None, weights: str) -> None:
        state = run if (run / "run.json").exists() else RunFolder(run).state
        model = json.loads((state / "run.json").read_bytes())["model"]
        self.loaded, _ = load_target(EngineConfig(model=model, drafter="none", threads=threads, weights=weights))
        self.target = self.loaded.target
        self.learned, self.held_out = (SampleStore(state, name).samples for name in ("replies", "held-out"))
        stored = Design(**json.loads(read_note(state / "start.safetensors")))
        if not self.held_out:
            raise SystemExit(f"{run} must hold a run with held-out replies")
        self._state, self._stored = state, stored
        keep_heap()

    def begin(self, recipe: Recipe, ops: TrainingOps) -> tuple[Design, Parameters]:
        if self._stored.taps != taps_for(self.target.spec):
            raise SystemExit("this measure needs a run with the taps of a new drafter")
        design = Design.new(recipe.method, self.target.spec, recipe, self._stored.keys["mask_token_id"])
        spec = design.spec(self.target.spec)
        return design, Parameters(
            self.target, spec, ops, *initial.begin(self.target, spec, recipe, self.learned, {}, None)
        )

    @property
    def kept_share(self) -> float:
        return Progress(**json.loads(read_note(self._state / "progress.safetensors"))).kept_share

    def trained(self, kept_share: float) -> Parameters:
        start_path = self._state / "start.safetensors"
        start, _ = load_groups(start_path)
        parameters = Parameters(
            self.target,
            self._stored.spec(self.target.spec),
            TrainingOps.fastest(self.target.ops, HOST),
            Start(start["bases"], start["scales"], **start["ids"]),
            load_group(self._state / "progress.safetensors", "values"),
        )
        blending.keep_share(parameters, start_path, kept_share)
        return parameters


class CountedOps(TrainingOps):
    """It leaves out attention's products, so its count is low."""

    operations = 0

    def matmul(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        self.operations += 2 * left.numel() * right.shape[1]
        return super().matmul(left, right)


def best_rate(ops: TrainingOps) -> float:
    """Operations per second, in the best of a few products of two square matrices."""
    square, seconds = torch.randn(SQUARE_SIZE, SQUARE_SIZE).to(ops.dtype), []
    for multiply in (ops.matmul, torch.matmul) * 3:
        started = time.perf_counter()
        multiply(square, square)
        seconds.append(time.perf_counter() - started)
    return 2 * SQUARE_SIZE**3 / min(seconds)


def speed(bench: Bench, turns: int = 6) -> None:
    """Steps of two batches, with each kind of product in turn. The first turn only warms up."""
    recipe, sides = Recipe(), []
    kinds = {
        "fp32": CountedOps(bench.target.ops, HOST, torch.float32),
        "fastest without bf16": CountedOps(bench.target.ops, HOST, torch.float32, rounded=True),
    }
    if (fastest := CountedOps.fastest(bench.target.ops, HOST)).dtype == torch.bfloat16:
        kinds["bf16"] = fastest
    for name, ops in kinds.items():
        parameters = bench.begin(recipe, ops)[1]
        sides.append((name, ops, parameters, Soap(parameters.values, recipe, ops), []))
    for turn in range(turns):
        for _, ops, parameters, optimizer, rows in sides:
            best, ops.operations, started = best_rate(ops), 0, time.perf_counter()
            for seed in (2 * turn, 2 * turn + 1):
                batch = examples.draw_batch(bench.learned, recipe, parameters.window, seed)
                objective.add_gradients(parameters, batch, recipe, seed)
            optimizer.step(1)
            seconds = time.perf_counter() - started
            rows.append((seconds, ops.operations / seconds / 1e9, best / 1e9, ops.operations / seconds / best))
    for name, *_, rows in sides:
        seconds, rate, best, share = map(statistics.median, zip(*rows[1:], strict=True))
        print(
            f"{name}: {seconds:.2f} s a step, {rate:.0f} G operations/s, {share:.0%} of the best product's {best:.0f}"
        )


@torch.no_grad()
def calibration(bench: Bench) -> None:
    """How often the best guess is right, by the probability given to it, where the guesses before it were right."""
    parameters, chances, hits = bench.trained(bench.kept_share), [], []
    columns = parameters.start.token_ids
    for sample in bench.held_out:
        for anchors in evaluation.anchor_parts(sample):
            batch = [examples.Example(sample, anchors, DRAFT_TOKENS, parameters.window)]
            slots = examples.Slots(batch)
            guesses = guess(parameters, batch, slots, columns)
            right = (columns[guesses.best_columns()] == slots.labels).view(DRAFT_TOKENS, -1)
            reached = torch.cat([torch.ones_like(right[:1]), right[:-1]]).cumprod(0).flatten().bool() & slots.labelled
            scores = guesses.logits if guesses.scores is None else guesses.scores
            chances.append(scores.float().softmax(1).amax(1)[reached])
            hits.append(right.flatten()[reached].float())
    chance, hit = torch.cat(chances), torch.cat(hits)
    bins = (chance * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    for inside in (bins == number for number in bins.unique()):
        print(f"{inside.sum():,} guesses: probability {chance[inside].mean():.2f}, right {hit[inside].mean():.2f}")


def blends(bench: Bench) -> None:
    """The run's start, what it exported, and all that it learned, on all held-out replies."""
    for share in sorted({0, bench.kept_share, 1}):
        parameters = bench.trained(share)
        accepted = evaluation.measure(parameters, bench.held_out, parameters.spec.trained_tokens)
        print(f"{share:.0%} of the change: held-out accept length {accepted.accept_length:.3f}", flush=True)


def designs(bench: Bench, out: Path, seconds: float) -> None:
    print(f"{sum(len(sample.anchors) for sample in bench.learned):,} tokens of replies")
    for name, (recipe, dtype) in DESIGNS.items():
        design, parameters = bench.begin(recipe, TrainingOps.fastest(bench.target.ops, HOST))
        with tempfile.TemporaryDirectory() as folder:
            learner = Learner(parameters, recipe, Path(folder) / "progress.safetensors")
            learner.learn(bench.learned, [], seconds, seconds, lambda: None)
        (out / name).mkdir(parents=True, exist_ok=True)
        export.write_drafter(out / name, parameters, design.config("z-lab", bench.target.spec), dtype)
        accepted = evaluation.measure(parameters, bench.held_out, DRAFT_TOKENS)
        print(
            f"{name}: {learner.progress.steps} steps, held-out accept length {accepted.accept_length:.3f}", flush=True
        )


def race(bench: Bench, out: Path, seconds: float) -> None:
    """Each design against plain decoding, on the built-in prompts that a run holds out."""
    loaded = replace(bench.loaded, config=replace(bench.loaded.config, max_model_len=Recipe().max_length))
    prompts = encode_prompts(loaded.engine(), PromptPool.read(BUILT_IN).held_out[:6], raw=False)
    for name in DESIGNS:
        speeds = measure_speeds(loaded, out / name, prompts, seconds)
        print(f"{name}: {speeds.drafted / speeds.plain:.2f}x on {speeds.num_replies} prompts", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--weights", choices=PRECISION_CHOICES, default="auto", help="as the run had them")
    commands = parser.add_subparsers(dest="command", required=True)
    measures = {"speed": speed, "calibration": calibration, "blends": blends}
    for name in measures:
        commands.add_parser(name).add_argument("run", type=Path)
    for name, seconds in {"designs": 240, "race": 90}.items():
        command = commands.add_parser(name)
        command.add_argument("run", type=Path)
        command.add_argument("out", type=Path)
        command.add_argument("--seconds", type=float, default=seconds, help="for each design")
    args = parser.parse_args()
    bench = Bench(args.run, args.threads, args.weights)
    print(f"{processor_name()}, {torch.get_num_threads()} threads")
    if args.command in measures:
        measures[args.command](bench)
    else:
        {"designs": designs, "race": race}[args.command](bench, args.out, args.seconds)


if __name__ == "__main__":
    main()
