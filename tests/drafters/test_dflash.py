"""The DFlash proposer against the `dflash` package, which gets each request alone and from scratch."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from foredraft.adapt.descent.recipe import Recipe
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.config import EngineConfig
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.methods import recognise
from foredraft.engine.loading import load
from foredraft.target.spec import TargetSpec
from foredraft.train.design import Design
from tests.support import gemma, tiny
from tests.support.engines import complete, engine_with, greedy
from tests.support.proposals import hidden_states, quick_only, ragged_run, reference_target

SLOW = pytest.mark.slow
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}
VARIANTS = {
    "published layout": {},
    "causal, with biases": {"is_causal": True, "attention_bias": True},
    "a sliding layer": SLIDING,
    "a sliding layer that is not causal": SLIDING | {"is_causal": False},
    "every layer sliding": SLIDING | {"layer_types": ["sliding_attention"] * 2},
    "scales and a cap": {"dflash_config": SCALED},
    "the last layer tapped": {"dflash_config": {"target_layer_ids": [3]}},
    "default taps": {"num_hidden_layers": 1, "dflash_config": {"target_layer_ids": None}},
}


@torch.no_grad()
def reference_hidden(target, drafter, tokens, num_rows, embedding=None, mask=None):
    states = hidden_states(target, tuple(tokens[:-1]))
    block = (target.model.embed_tokens.weight if embedding is None else embedding)[
        [tokens[-1]] + [tiny.MASK] * (num_rows - 1)
    ]
    if mask is not None:
        block[1:] = mask
    return drafter(
        target_hidden=torch.cat([states[id + 1] for id in drafter.target_layer_ids], dim=-1),
        noise_embedding=block[None] * drafter.config.dflash_config.get("input_embedding_scale", 1),
        position_ids=torch.arange(len(tokens) - 1 + num_rows)[None],
    )[0]


@pytest.mark.parametrize(
    ("backend", "draft_tokens"), [pytest.param("cpu", 15, marks=SLOW), ("cpu", 4), pytest.param("torch", 7, marks=SLOW)]
)
@pytest.mark.parametrize("variant", quick_only(VARIANTS, "published layout", "a sliding layer", "scales and a cap"))
@torch.no_grad()
def test_logits_match_the_reference_at_every_step(tiny_llama, tmp_path, variant, backend, draft_tokens):
    target, drafter = reference_target(), tiny.drafter(**VARIANTS[variant])
    records = ragged_run(tiny_llama, tiny.save_drafter(tmp_path, drafter), draft_tokens, backend=backend)
    assert len(records) > 15
    for tokens, logits, proposal in records:
        hidden = reference_hidden(target, drafter, tokens, len(logits) + 1)
        torch.testing.assert_close(logits, drafter.compute_logits(hidden[1:], target.lm_head), rtol=0, atol=5e-4)
        assert proposal == logits.argmax(-1).tolist()


def test_a_drafter_for_gemma_reads_the_embeddings_as_gemma_scales_them(tmp_path):
    target = gemma.text_model("dense")
    drafter = tiny.drafter()
    folders = tiny.save_target(tmp_path / "target", target), tiny.save_drafter(tmp_path / "drafter", drafter)
    embedding = target.model.embed_tokens(torch.arange(tiny.VOCAB_SIZE))
    for tokens, logits, _ in ragged_run(*folders, 4)[:5]:
        hidden = reference_hidden(target, drafter, tokens, len(logits) + 1, embedding)
        torch.testing.assert_close(logits, drafter.compute_logits(hidden[1:], target.lm_head), rtol=0, atol=5e-4)

    spec = TargetSpec.read(Checkpoint(folders[0]))
    own = Design.new("dflash", spec, Recipe(), tiny.MASK)
    for format in ("z-lab", "speculators"):
        config = recognise(format, own.config(format, spec))
        read = DFlashSpec.read(config, spec)
        assert read.embedding_scale == Design.of(config, read, spec).spec(spec).embedding_scale == 1


def test_the_anchor_row_predicts_when_the_checkpoint_says_so(tiny_llama, tmp_path):
    target, drafter = reference_target(), tiny.drafter({"sample_from_anchor": True})
    for tokens, logits, _ in ragged_run(tiny_llama, tiny.save_drafter(tmp_path, drafter), 4):
        expected = reference_hidden(target, drafter, tokens, len(logits)) @ target.lm_head.weight.T
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("own_tables", [False, True])
def test_a_reduced_vocabulary_is_mapped_to_the_targets_ids(tiny_llama, tmp_path, own_tables):
    target, drafter = reference_target(), tiny.drafter(draft_vocab_size=50)
    ids, generator = torch.arange(50) * 5 + 3, torch.Generator().manual_seed(0)
    tensors, head, embedding, mask = {"d2t": ids - torch.arange(50)}, target.lm_head.weight[ids], None, None
    if own_tables:
        head, embedding, mask = (torch.randn(n, tiny.HIDDEN_SIZE, generator=generator) / 8 for n in (50, 259, 1))
        tensors |= {"lm_head.weight": head, "embed_tokens.weight": embedding}
        torch.save({"embedding": mask[0]}, tmp_path / "mask_embedding.pt")
    for tokens, logits, proposal in ragged_run(tiny_llama, tiny.save_drafter(tmp_path, drafter, **tensors), 4):
        expected = reference_hidden(target, drafter, tokens, len(logits) + 1, embedding, mask)[1:] @ head.T
        torch.testing.assert_close(logits[:, ids], expected, rtol=0, atol=5e-4)
        assert proposal == ids[expected.argmax(-1)].tolist()


@pytest.mark.parametrize("codebook_suffix", ["", ".weight"])
@pytest.mark.parametrize(
    "variant", quick_only(["published layout", "a sliding layer", "scales and a cap"], "published layout")
)
@torch.no_grad()
def test_dflash2_matches_the_reference(tiny_llama, tmp_path, variant, codebook_suffix):
    target, drafter = reference_target(), tiny.dflash2(**VARIANTS[variant])
    drafter.config.save_pretrained(tmp_path)
    tensors = {
        name.replace("codebook.weight", "codebook" + codebook_suffix): t for name, t in drafter.state_dict().items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    for tokens, scores, proposal in ragged_run(tiny_llama, tmp_path, 6):
        hidden, anchor = reference_hidden(target, drafter, tokens, len(scores) + 1)[None, 1:], torch.tensor(tokens[-1:])
        assert proposal == drafter.propose(hidden, anchor, target.lm_head, 0.0)[0][0].tolist()
        _, candidates, draft_probs = drafter.propose(hidden[:, :1], anchor, target.lm_head, 1.0)
        torch.testing.assert_close(scores[0].softmax(0)[candidates[0, 0]], draft_probs[0, 0], rtol=0, atol=5e-4)


class Logging:
    def __init__(self, drafter):
        self.drafter, self.records, self.batch_sizes = drafter, [], set()

    def __getattr__(self, name):
        return getattr(self.drafter, name)

    def propose(self, queries, cache, sampler):
        drafts = self.drafter.propose(queries, cache, sampler)
        self.records += [(tuple(q.tokens), tuple(draft.tokens)) for q, draft in zip(queries, drafts, strict=True)]
        self.batch_sizes.add(len(queries))
        return drafts


@SLOW
@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_blocks_of_16_get_the_same_proposals_and_accept_length_at_any_batch_size(tiny_llama, tmp_path, weights):
    # Over eight tokens a random drafter is often right, so that accepted counts differ within a batch.
    head = torch.zeros(tiny.VOCAB_SIZE, tiny.HIDDEN_SIZE)
    head[:8] = reference_target().lm_head.weight.detach()[:8]
    model = tiny.edited_copy(tiny_llama, tmp_path / "target", tensors={"lm_head.weight": head})
    drafter = tiny.save_drafter(tmp_path / "drafter", tiny.drafter())
    loaded = load(EngineConfig(model=model, drafter=drafter, draft_tokens=15, weights=weights, draft_weights=weights))
    prompts, params = [tiny.random_tokens(3 + 2 * seed, seed) for seed in range(36)], greedy(24)
    plain = [completion.token_ids for completion in complete(engine_with(loaded), prompts, params)]
    runs = []
    for batch_size in (1, 4, 8, 16, 32):
        spy = Logging(loaded.drafters[0])
        config = replace(loaded.config, max_num_seqs=batch_size)
        completions = complete(replace(loaded, config=config, drafters=[spy]).engine(), prompts, params)
        assert max(spy.batch_sizes) == batch_size
        assert [completion.token_ids for completion in completions] == plain
        runs.append((sorted(spy.records), [completion.accept_length for completion in completions]))
    assert all(run == runs[0] for run in runs)
    assert sum(runs[0][1]) / len(prompts) > 1.05
