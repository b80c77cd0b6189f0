"""The default model with the bundled drafter, on real weights."""

import json
import subprocess
import sys

import pytest

from foredraft.bench.prompt_sets import prompt_sets
from foredraft.config import EngineConfig
from foredraft.drafters.selection import BUNDLED_FOLDER
from foredraft.engine.loading import load
from foredraft.engine.prompts import encode_prompts
from tests.support.engines import complete, engine_with, greedy

MEASURE_MEMORY = """
import json, psutil
from foredraft import LLM, SamplingParams

llm, most = LLM(), 0
for delta in llm.stream([{"role": "user", "content": "Tell a story."}], SamplingParams(temperature=0, max_tokens=40)):
    most = max(most, psutil.Process().memory_info().rss)
print(json.dumps([most, delta.completion.accept_length]))
"""


@pytest.fixture(scope="module")
def loaded():
    return load(EngineConfig(drafter="bundled"))


def run(loaded, num_prompts, max_tokens, draft_tokens, batch_size):
    engine = engine_with(loaded, loaded.drafter if draft_tokens else None, draft_tokens, max_num_seqs=batch_size)
    ((_, prompts),) = prompt_sets(["gsm8k"], num_prompts)
    completions = complete(engine, encode_prompts(engine, prompts), greedy(max_tokens))
    return [completion.token_ids for completion in completions], [completion.steps for completion in completions]


def bundled_bytes():
    return sum(path.stat().st_size for path in BUNDLED_FOLDER.iterdir())


def test_the_bundled_drafter_is_at_most_32_mb():
    assert 1e6 < bundled_bytes() <= 32e6


@pytest.mark.real_model
@pytest.mark.parametrize(("draft_tokens", "num_prompts", "batch_sizes"), [(5, 32, (1, 4, 8, 16, 32)), (15, 4, (1, 4))])
def test_tokens_are_plain_decodings_and_steps_do_not_depend_on_the_batch(
    loaded, draft_tokens, num_prompts, batch_sizes
):
    plain, plain_steps = run(loaded, num_prompts, 24, 0, num_prompts)
    runs = [run(loaded, num_prompts, 24, draft_tokens, batch_size) for batch_size in batch_sizes]
    steps = runs[0][1]
    assert runs == [(plain, steps)] * len(batch_sizes)
    assert sum(plain_steps) / sum(steps) > 1.6


@pytest.mark.real_model
def test_resident_memory_is_the_weights_the_pages_and_at_most_600_mb():
    process = subprocess.run([sys.executable, "-c", MEASURE_MEMORY], capture_output=True, text=True, check=True)
    resident, accept_length = json.loads(process.stdout)
    target_bytes, page_bytes = 361_821_120 * 2, 32 * 32 * 5 * 64 * 2 * 2
    assert target_bytes < resident < target_bytes + bundled_bytes() + 3 * page_bytes + 600e6
    assert accept_length > 1
