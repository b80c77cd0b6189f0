"""Short training runs, whose length is in steps and not in the machine's speed."""

import shutil
from types import SimpleNamespace

import pytest

from foredraft.adapt.descent.recipe import Recipe
from foredraft.core.config import EngineConfig
from foredraft.prompts import Prompt
from foredraft.train.budget import Times
from foredraft.train.folder import beside
from foredraft.train.prompt_pool import PromptPool
from foredraft.train.run import Job, Run

PROMPTS = [Prompt.of_text(number, f"Question {number * 37}") for number in range(8)]
POOL = PromptPool.of(PROMPTS)
RECIPE = Recipe(
    reply_share=0.2,
    max_reply_tokens=24,
    rank=32,
    max_draft_vocab_size=240,
    blocks_per_batch=((5, 32), (3, 64)),
    num_common_tokens=64,
    matrix_rate=5e-3,
)


class CountingClock:
    """A second passes at each look."""

    def __init__(self):
        self.now = 0

    def monotonic(self):
        self.now += 1
        return self.now


@pytest.fixture(scope="module")
def counted_time():
    with pytest.MonkeyPatch.context() as patch:
        for module in ("blending", "learning", "replies"):
            patch.setattr(f"foredraft.train.{module}.time", CountingClock())
        patch.setattr("foredraft.adapt.reading.time", CountingClock())
        patch.setattr("foredraft.train.turns.time", SimpleNamespace(monotonic=lambda: 0))
        yield


def new_run(model, out, pool=POOL, engine_options=None, **options):
    config = EngineConfig(model=model, max_num_seqs=8, **engine_options or {})
    return Run(config, pool, Job(out, **{"recipe": RECIPE} | options))


def copy_run(out, new_out):
    shutil.copytree(beside(out), beside(new_out))
    return shutil.copytree(out, new_out)


def train(model, out, seconds, report=lambda share, activity: None, **options):
    return new_run(model, out, **options).train(Times(seconds, seconds, 99, 0), report)


def parameters_of(model, out, **options):
    return new_run(model, out, **options)._learner().parameters
