"""int8 and int4 targets: near the original, and the same with and without drafts."""

import pytest
import torch

from foredraft import LLM, SamplingParams
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.ops.cpu import supported_instruction_sets
from tests.support import tiny
from tests.support.engines import logits_in_chunks, with_free_rows
from tests.support.gpu import with_their_tiers
from tests.support.proposals import ragged_run

TOKENS = tiny.random_tokens(40, seed=0)
WHOLE_GROUPS = {"hidden_size": 96, "intermediate_size": 64}
KINDS = {
    "llama": ("llama", {}),
    "llama in whole groups": ("llama", WHOLE_GROUPS),
    "interleaved": ("ernie4_5", WHOLE_GROUPS | {"head_dim": 16}),
    "hybrid with experts": ("qwen3_5_moe_text", WHOLE_GROUPS | tiny.HYBRID | tiny.EXPERTS | tiny.SHARED_EXPERT),
}


def saved(folder, kind="llama in whole groups"):
    return tiny.save_target(folder, tiny.target(KINDS[kind][0], **KINDS[kind][1]))


def logits(folder, weights, chunk=40, **options):
    target = load(EngineConfig(model=folder, drafter="none", weights=weights, **options)).target
    return logits_in_chunks(target, TOKENS, chunk)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_near_the_originals_and_the_same_in_any_chunks(tmp_path, kind):
    exact = logits(saved(tmp_path, kind), "fp32")
    for weights, least, most in (("int8", 0.003, 0.12), ("int4", 0.1, 0.75)):
        whole = logits(tmp_path, weights)
        assert least < (whole - exact).std(1).median() / exact.std() < most
        assert torch.equal(whole, logits(tmp_path, weights, chunk=1, threads=1))
        assert (logits(tmp_path, weights, backend="torch") - whole).std(1).median() / exact.std() < 0.08


@pytest.mark.parametrize("isa", with_their_tiers(supported_instruction_sets()))
@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_trees_give_plain_decodings_tokens_at_every_precision(tiny_llama, monkeypatch, isa, weights):
    monkeypatch.setenv("FOREDRAFT_ISA", isa)
    params = [SamplingParams(temperature=t, seed=1, max_tokens=50, ignore_eos=True) for t in (0, 0.7)]
    plain = LLM(tiny_llama, drafter="none", weights=weights).generate(["ab", "cde"], params)
    llm = LLM(tiny_llama, drafter=[tiny_llama, "ngram"], weights=weights)
    with_free_rows(llm._engine)  # a planner would rest a drafter that costs as much as the target
    drafted = llm.generate(["ab", "cde"], params)
    assert [c.token_ids for c in drafted] == [c.token_ids for c in plain]
    assert drafted[0].steps < 49


@pytest.mark.parametrize("method", ["dflash2", "dspark", "eagle3"])
def test_a_drafter_on_a_quantised_and_padded_head_proposes_much_as_before(tiny_llama, tiny_family, method):
    """The head's 259 rows are padded to whole panels, and its 72 columns to whole groups."""
    exact, rounded = (
        ragged_run(tiny_llama, tiny_family[method], 1, weights=weights, draft_weights=weights)
        for weights in ("fp32", "int8")
    )
    expected = {tuple(tokens): proposal for tokens, _, proposal in exact}
    same = [expected[tuple(tokens)] == proposal for tokens, _, proposal in rounded if tuple(tokens) in expected]
    assert sum(same) > max(5, 0.5 * len(same))  # rounding flips about a third of DFlash2's here; a wrong head, all
    assert max(proposal[0] for _, _, proposal in rounded) < tiny.VOCAB_SIZE
