"""Exported drafters in the reference packages, and the reference packages' drafters in the trainer."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import load_file

from foredraft import ForedraftError
from foredraft.adapt.descent.examples import Example, Slots
from foredraft.adapt.descent.student import guess
from foredraft.adapt.samples import SampleStore
from foredraft.cache.model import ModelCache
from foredraft.core.batch import Batch, Span, chain_parents
from foredraft.core.config import EngineConfig
from foredraft.drafters.protocol import DraftQuery
from foredraft.engine.loading import load
from foredraft.sampling.draw import Rules
from foredraft.sampling.sampler import Sampler
from foredraft.train.folder import beside
from tests.drafters.test_speculators import block_logits, check
from tests.support import families, tiny
from tests.support.engines import greedy, logits_in_chunks
from tests.support.proposals import ragged_run
from tests.support.training import RECIPE, counted_time, parameters_of, train

__all__ = ["counted_time"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dflash", "dflash2", "dspark"])
def test_speculators_loads_it_and_proposes_the_same_tokens(tiny_llama, tmp_path, method, counted_time):
    train(tiny_llama, tmp_path, 30, method=method, format="speculators")
    config = families.speculators.SpeculatorModelConfig.from_pretrained(tmp_path)
    config.transformer_layer_config._attn_implementation = "eager"
    model = families.speculators.SpeculatorModel.from_pretrained(tmp_path, config=config, dtype=torch.float32)
    with torch.no_grad():
        check([record for record in ragged_run(tiny_llama, tmp_path, 4) if len(record[2]) > 1], model, block_logits)
    assert "`aux_hidden_state_layer_ids`: `[2, 3]`" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kind"), [("dflash", DFlashDraftModel), ("dflash2", DFlash2DraftModel)])
def test_dflash_loads_it_and_proposes_the_same_tokens(tiny_llama, tmp_path, method, kind, counted_time):
    train(tiny_llama, tmp_path, 30, method=method, recipe=replace(RECIPE, window=20))
    model, target = kind.from_pretrained(tmp_path, dtype=torch.float32), tiny.target()
    for tokens, _, proposal in ragged_run(tiny_llama, tmp_path, 4):
        with torch.no_grad():
            states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
            hidden = model(
                target_hidden=torch.cat([states[id + 1] for id in model.target_layer_ids], dim=-1),
                noise_embedding=target.model.embed_tokens.weight[[tokens[-1]] + [tiny.MASK] * len(proposal)][None],
                position_ids=torch.arange(len(tokens) + len(proposal))[None],
            )[:, 1:]
            if method == "dflash":
                expected = model.compute_logits(hidden, target.lm_head).argmax(-1)
            else:
                expected = model.propose(hidden, torch.tensor(tokens[-1:]), target.lm_head, 0.0)[0]
        assert proposal == expected[0].tolist()


def first_guess(model, folder, tokens):
    loaded = loaded_pair(model, folder)
    (drafter,), ops = loaded.drafters, loaded.target.ops
    span, memory = (
        Span(0, tokens[:-1], chain_parents(len(tokens) - 1), 0, range(3)),
        ModelCache(ops, drafter.cache_shape, 3, 1),
    )
    drafter.observe(Batch.of([span]), logits_in_chunks(loaded.target, tokens[:-1], 99, drafter.taps)[1], memory)
    query = DraftQuery(0, tokens, span.pages, 3, Rules(greedy(9), 0))
    return drafter.propose([query], memory, Sampler(ops, tiny.VOCAB_SIZE, coupled=True))[0].tokens[0]


@cache
def loaded_pair(model, folder):
    return load(EngineConfig(model=model, drafter=folder, draft_weights="fp32"))


WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 6}
FOREIGN = {
    "bidirectional": lambda: tiny.drafter(),
    "windows, biases and scales": lambda: tiny.drafter(
        {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 3.0},
        attention_bias=True,
        **WINDOWS,
    ),
    "interleaved": lambda: tiny.drafter({"is_neox_style": False}),
    "dflash2": lambda: tiny.dflash2(),
}


@pytest.mark.parametrize("name", [*(pytest.param(name, marks=pytest.mark.slow) for name in FOREIGN), "dspark"])
def test_a_foreign_drafter_is_the_same_in_training_and_after_export(
    tiny_llama, tiny_family, tmp_path, name, counted_time
):
    folder = tiny_family[name] if name == "dspark" else tiny.save_drafter(tmp_path / "init", FOREIGN[name]())
    still = replace(RECIPE, matrix_rate=0, vector_rate=0, table_rate=0)
    options = {"init": str(folder), "recipe": still, "precision": "fp32"}
    train(tiny_llama, tmp_path / "out", 20, **options)
    before, after = (ragged_run(tiny_llama, each, 3) for each in (folder, tmp_path / "out"))
    torch.testing.assert_close([record[1] for record in after], [record[1] for record in before], rtol=0, atol=1e-4)

    parameters = parameters_of(tiny_llama, tmp_path / "out", **options)
    sample = SampleStore(beside(tmp_path / "out"), "replies").samples[0]
    examples = [Example(sample, torch.tensor(sample.anchors), 3, parameters.window)]
    columns = parameters.start.token_ids
    firsts = columns[guess(parameters, examples, Slots(examples), columns).best_columns()][: len(sample.anchors)]
    served = [first_guess(tiny_llama, folder, sample.tokens[: anchor + 1].tolist()) for anchor in sample.anchors]
    assert (firsts == torch.tensor(served)).float().mean() > 0.8  # it trains in bf16


@pytest.mark.slow
def test_a_dflash_drafter_that_gains_a_head_starts_with_its_own_logits(
    tiny_llama, tiny_drafter, tmp_path, counted_time
):
    still = replace(RECIPE, matrix_rate=0, vector_rate=0, table_rate=0, max_draft_vocab_size=tiny.VOCAB_SIZE)
    train(tiny_llama, tmp_path, 20, init=str(tiny_drafter), method="dspark", recipe=still, precision="fp32")
    assert json.loads((tmp_path / "config.json").read_text())["markov_head_type"] == "rnn"
    assert load_file(tmp_path / "model.safetensors")["markov_head.markov_w1.weight"].any()  # or it could never learn
    before, after = (ragged_run(tiny_llama, each, 3) for each in (tiny_drafter, tmp_path))
    torch.testing.assert_close([record[1] for record in after], [record[1] for record in before], rtol=0, atol=1e-4)


def test_a_format_that_would_change_the_drafter_is_refused(tiny_llama, tmp_path, counted_time):
    folder = tiny.save_drafter(tmp_path / "init", tiny.drafter(is_causal=True))
    with pytest.raises(ForedraftError, match="cannot express this drafter's attention masks"):
        train(tiny_llama, tmp_path / "out", 9, init=str(folder), format="speculators")


@pytest.mark.slow
def test_a_mask_embedding_is_kept_and_never_exported_where_it_would_be_lost(tiny_llama, tmp_path, counted_time):
    folder = tiny.save_drafter(tmp_path / "init", tiny.drafter())
    torch.save({"embedding": torch.ones(tiny.HIDDEN_SIZE)}, folder / "mask_embedding.pt")
    train(tiny_llama, tmp_path / "out", 20, init=str(folder))
    assert torch.load(tmp_path / "out" / "mask_embedding.pt")["embedding"].tolist() == [1] * tiny.HIDDEN_SIZE
    with pytest.raises(ForedraftError, match="mask embedding"):
        train(tiny_llama, tmp_path / "out", 20, init=str(folder), format="speculators")


def test_the_config_leaves_nothing_to_guess(tiny_llama, tmp_path, counted_time):
    train(tiny_llama, tmp_path, 9)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["is_neox_style"], config["is_causal"], config["foredraft"]["format_version"]) == (True, True, 1)
    assert {"target_layer_ids", "sample_from_anchor", "mask_token_id", "block_size"} <= config["dflash_config"].keys()
