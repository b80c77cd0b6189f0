"""The real bundled drafter, and the files that are shipped for it."""

import pytest

from foredraft.adapt import fitting
from foredraft.adapt.passages import read_passages
from foredraft.adapt.pieces import finished
from foredraft.adapt.reading import Reading
from foredraft.adapt.saving import save_drafter
from foredraft.adapt.source import Source
from foredraft.bench import BUILT_IN as BENCHMARKS
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.core.config import EngineConfig
from foredraft.drafters.dspark import DSparkSpec
from foredraft.engine.loading import load
from foredraft.engine.probe import built_in_tokens
from foredraft.ops.formats import Format
from foredraft.train.prompt_pool import BUILT_IN, PromptPool
from tests.support.engines import SMOLLM2_135M, complete, greedy


def test_the_features_are_of_these_passages_and_no_prompt_is_one_that_judges_a_drafter():
    passages = read_passages()
    for passage, places in zip(passages, Source.read().places, strict=True):
        assert len(passage.prompt) + 1 in places
        assert 0 < len(passage.prompt) + 1 + len(passage.reply) - places[-1] < 40  # the last token has no features
    judging = [prompt for _, prompts in prompt_sets(BENCHMARKS, None) for prompt in prompts]
    judging += PromptPool.read(BUILT_IN).held_out
    assert {passage.prompt for passage in passages}.isdisjoint(prompt.raw_text for prompt in judging)


@pytest.mark.real_model
def test_a_few_passages_fit_it_to_a_narrower_model(tmp_path):
    options = {"model": SMOLLM2_135M, "weights": "int8"}
    loaded = load(EngineConfig(drafter="none", **options))
    config = fitting.fitted_config(loaded)
    spec = DSparkSpec.read(config, loaded.target.spec)
    reading = Reading(loaded, spec.taps, tmp_path)
    next(_ for _ in reading.read(512) if reading.num_read == 12)
    reading.save()
    fitted = finished(fitting.fit(loaded, spec, reading))
    finished(save_drafter(tmp_path, fitted.checkpoint(), config.fields, Format.INT8))
    engine = load(EngineConfig(drafter=tmp_path, draft_tokens=3, **options)).engine()
    completions = complete(engine, built_in_tokens(loaded.tokenizer, 4), greedy(32))
    assert sum(len(each.token_ids) - 1 for each in completions) / sum(each.steps for each in completions) > 1.35
