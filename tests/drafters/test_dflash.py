"""The DFlash proposer against the `dflash` package, which gets each request alone and from scratch."""

from dataclasses import replace

import pytest
import torch

from foredraft.batch import Draft
from foredraft.config import EngineConfig
from foredraft.engine.loading import load
from tests.support import tiny
from tests.support.engines import complete, drain, engine_with, greedy

SLIDING = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}
VARIANTS = {
    "published layout": {},
    "causal, with biases": {"is_causal": True, "attention_bias": True},
    "a sliding layer": SLIDING,
    "a sliding layer that is not causal": SLIDING | {"is_causal": False},
    "scales and a cap": {"dflash_config": SCALED},
    "the last layer tapped": {"dflash_config": {"target_layer_ids": [3]}},
    "default taps": {"num_hidden_layers": 1, "dflash_config": {"target_layer_ids": None}},
}


class Spy:
    """Records a real drafter's logits, but drafts the truth up to a varying point, so accepted counts differ."""

    def __init__(self, drafter, truths):
        self.drafter, self.truths, self.records, self.batch_sizes = drafter, truths, [], set()

    def __getattr__(self, name):
        return getattr(self.drafter, name)

    def propose(self, queries, cache):
        logits = self.drafter.logits(queries, cache).split([query.max_tokens for query in queries])
        self.batch_sizes.add(len(queries))
        drafts = []
        for query, rows, own in zip(queries, logits, self.drafter.propose(queries, cache), strict=True):
            self.records.append((list(query.tokens), rows, list(own.tokens)))
            truth = self.truths[query.request_id][len(query.tokens) :][: query.max_tokens]
            num_right = len(self.records) * 5 % (query.max_tokens + 1)
            drafts.append(Draft.chain(truth[:num_right] + [tiny.other_than(token) for token in truth[num_right:]]))
        return drafts


def ragged_run(target_folder, drafter_folder, draft_tokens, **options):
    """Requests join late, leave early, cross page edges and draft while others are still in prefill."""
    loaded = load(EngineConfig(model=target_folder, drafter=drafter_folder, draft_tokens=draft_tokens, **options))
    prompts = [tiny.random_tokens(length, seed=length) for length in (1, 29, 60, 95, 31)]
    params = [greedy(count, ignore_eos=True) for count in (45, 12, 40, 25, 30)]
    plain = engine_with(loaded)
    truths = [
        prompt + complete(plain, [prompt], each)[0].token_ids for prompt, each in zip(prompts, params, strict=True)
    ]
    spy = Spy(loaded.drafter, truths)
    engine = engine_with(loaded, spy, draft_tokens, max_num_seqs=3, max_num_batched_tokens=3 * draft_tokens + 9)
    replies = list(map(engine.submit, prompts, params))
    drain(engine)
    assert [reply.request.tokens for reply in replies] == truths
    assert max(spy.batch_sizes) > 1
    return spy.records


@torch.no_grad()
def reference_hidden(target, drafter, tokens, num_rows, embedding=None, mask=None):
    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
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


@pytest.mark.parametrize(("backend", "draft_tokens"), [("cpu", 15), ("cpu", 4), ("torch", 7)])
@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_logits_match_the_reference_at_every_step(tiny_llama, tmp_path, variant, backend, draft_tokens):
    target, drafter = tiny.target(), tiny.drafter(**VARIANTS[variant])
    records = ragged_run(tiny_llama, tiny.save_drafter(tmp_path, drafter), draft_tokens, backend=backend)
    assert len(records) > 15
    for tokens, logits, proposal in records:
        hidden = reference_hidden(target, drafter, tokens, len(logits) + 1)
        torch.testing.assert_close(logits, drafter.compute_logits(hidden[1:], target.lm_head), rtol=0, atol=5e-4)
        assert proposal == logits.argmax(-1).tolist()


def test_the_anchor_row_predicts_when_the_checkpoint_says_so(tiny_llama, tmp_path):
    target, drafter = tiny.target(), tiny.drafter({"sample_from_anchor": True})
    for tokens, logits, _ in ragged_run(tiny_llama, tiny.save_drafter(tmp_path, drafter), 4):
        expected = reference_hidden(target, drafter, tokens, len(logits)) @ target.lm_head.weight.T
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("own_tables", [False, True])
def test_a_reduced_vocabulary_is_mapped_to_the_targets_ids(tiny_llama, tmp_path, own_tables):
    target, drafter = tiny.target(), tiny.drafter(draft_vocab_size=50)
    ids, generator = torch.arange(50) * 5 + 3, torch.Generator().manual_seed(0)
    tensors, head, embedding, mask = {"d2t": ids - torch.arange(50)}, target.lm_head.weight[ids], None, None
    if own_tables:
        head, embedding, mask = (torch.randn(n, tiny.HIDDEN_SIZE, generator=generator) / 8 for n in (50, 259, 1))
        tensors |= {"lm_head.weight": head, "embed_tokens.weight": embedding}
        torch.save({"embedding": mask[0]}, tmp_path / "mask_embedding.pt")
    for tokens, logits, proposal in ragged_run(tiny_llama, tiny.save_drafter(tmp_path, drafter, **tensors), 4):
        expected = reference_hidden(target, drafter, tokens, len(logits) + 1, embedding, mask)[1:] @ head.T
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-4)
        assert proposal == ids[logits.argmax(-1)].tolist()


class Logging(Spy):
    def propose(self, queries, cache):
        drafts = self.drafter.propose(queries, cache)
        self.records += [
            (tuple(query.tokens), tuple(draft.tokens)) for query, draft in zip(queries, drafts, strict=True)
        ]
        self.batch_sizes.add(len(queries))
        return drafts


@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_blocks_of_16_get_the_same_proposals_and_accept_length_at_any_batch_size(tiny_llama, tmp_path, weights):
    # Over eight tokens a random drafter is often right, so that accepted counts differ within a batch.
    head = torch.zeros(tiny.VOCAB_SIZE, tiny.HIDDEN_SIZE)
    head[:8] = tiny.target().lm_head.weight.detach()[:8]
    model = tiny.edited_copy(tiny_llama, tmp_path / "target", tensors={"lm_head.weight": head})
    drafter = tiny.save_drafter(tmp_path / "drafter", tiny.drafter())
    loaded = load(EngineConfig(model=model, drafter=drafter, draft_tokens=15, weights=weights, draft_weights=weights))
    prompts, params = [tiny.random_tokens(3 + 2 * seed, seed) for seed in range(40)], greedy(60)
    plain = [completion.token_ids for completion in complete(engine_with(loaded), prompts, params)]
    runs = []
    for batch_size in (1, 4, 8, 16, 32):
        spy = Logging(loaded.drafter, None)
        config = replace(loaded.config, max_num_seqs=batch_size)
        completions = complete(replace(loaded, config=config, drafter=spy).engine(), prompts, params)
        assert max(spy.batch_sizes) == batch_size
        assert [completion.token_ids for completion in completions] == plain
        runs.append((sorted(spy.records), [completion.accept_length for completion in completions]))
    assert all(run == runs[0] for run in runs)
    assert sum(runs[0][1]) / len(prompts) > 1.05
