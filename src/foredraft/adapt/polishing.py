"""A fit's first gradient steps. They see shipped text alone, so their result may be stored and serve any salt."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from foredraft.adapt.fitting import Fitted
from foredraft.adapt.pieces import Pieces
from foredraft.adapt.reading import Reading
from foredraft.adapt.rounds import Checkpoint, Round, require_round_memory
from foredraft.adapt.samples import STORED_DTYPE, Sample, SampleStore
from foredraft.core.batch import pages_for
from foredraft.core.config import EngineConfig
from foredraft.core.errors import InsufficientMemoryError, TrainingError
from foredraft.core.repetition import loop_start
from foredraft.core.request import SamplingParams
from foredraft.drafters.dspark import DSparkSpec
from foredraft.drafters.recorder import Recorder
from foredraft.engine.core import Engine
from foredraft.engine.loading import Loaded

_log = logging.getLogger(__name__)

_PASSES = 0.7
_HELD_OUT_PASSAGES = 12
_REPLIES_AT_ONCE = 4  # a kill loses those under way
_REPLY = SamplingParams(max_tokens=96, temperature=0)


def polish(
    loaded: Loaded,
    spec: DSparkSpec,
    fitted: Fitted,
    reading: Reading,
    folder: Path,
    rows_at_once: int,
    is_wanted: Callable[[], bool],
) -> Pieces[Fitted | None]:
    """Other models wrote the passages, and learning them can mislead. So the target's own replies judge the result."""
    try:
        require_round_memory(spec)
    except InsufficientMemoryError as error:
        _log.warning("the fit does without its gradient steps: %s", error)
        return None
    samples = reading.store.samples
    places = range(1, len(samples), max(2, len(samples) // _HELD_OUT_PASSAGES))[:_HELD_OUT_PASSAGES]
    prompts = [samples[place].tokens[: samples[place].num_prompt_tokens].tolist() for place in places]
    replies = _stored_replies(folder)
    yield from _write_replies(loaded, spec, prompts, rows_at_once, replies)
    if not replies.samples:
        return None
    round = Round(
        target=loaded.target,
        spec=spec,
        learned=[sample for place, sample in enumerate(samples) if place not in places],
        held_out=replies.samples,
        passes=_PASSES,
        is_wanted=is_wanted,
        checkpoint=Checkpoint(folder / "round.safetensors"),
        learns_tables=True,
    )
    result = yield from round.run(fitted.tensors, fitted.token_ids)
    return Fitted(result[1], fitted.token_ids) if result else None


def _stored_replies(folder: Path) -> SampleStore:
    try:
        return SampleStore(folder, "replies")
    except TrainingError:  # they are damaged
        for path in folder.glob("replies-*"):
            path.unlink()
    return SampleStore(folder, "replies")


def _write_replies(
    loaded: Loaded, spec: DSparkSpec, prompts: Sequence[list[int]], rows_at_once: int, store: SampleStore
) -> Pieces[None]:
    num_asked = store.note.get("num_asked", 0)
    if num_asked >= len(prompts):
        return
    target = loaded.target
    recorder = Recorder([*spec.taps, target.spec.num_layers], STORED_DTYPE)
    length = min(max(map(len, prompts)) + (_REPLY.max_tokens or 0), target.spec.context_length)
    shape = target.cache_shape
    config = EngineConfig(
        max_model_len=length,
        max_num_seqs=_REPLIES_AT_ONCE,
        max_num_batched_tokens=rows_at_once,
        tensor_parallel_size=loaded.config.tensor_parallel_size,
        prefix_cache_bytes=pages_for(length) * (shape.full_page_bytes + shape.sliding_page_bytes),
    )
    engine = replace(loaded, config=config, drafters=[recorder], draft_tokens=0, planned=False).engine()
    for start in range(num_asked, len(prompts), _REPLIES_AT_ONCE):
        end = start + _REPLIES_AT_ONCE
        if written := (yield from _answer(engine, recorder, prompts[start:end])):
            store.add(written, {"num_asked": end})


def _answer(engine: Engine, recorder: Recorder, prompts: Sequence[list[int]]) -> Pieces[list[Sample]]:
    replies = []
    for prompt in prompts:  # one by one, so that a template's opening is read once
        replies.append(reply := engine.submit(prompt, _REPLY))
        while not reply.request.decoding:
            yield
            engine.step()
    while engine.num_requests:
        yield
        engine.step()
    samples = []
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply.token_ids[: loop_start(reply.token_ids)]
        states = recorder.take(reply.request.id)[: len(tokens) - 1]
        samples.append(Sample(len(prompt), torch.tensor(tokens), states.__getitem__))
    return [sample for sample in samples if sample.anchors]
