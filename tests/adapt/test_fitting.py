"""A fitted drafter is held against the drafter that it came from, on a twin of that one's target."""

import pytest
import torch

from foredraft.adapt import fitting, tables
from foredraft.adapt.descent import initial
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.passages import NO_PLACE, Passage, read_passages
from foredraft.adapt.pieces import finished
from foredraft.adapt.reading import Reading
from foredraft.adapt.saving import save_drafter
from foredraft.adapt.source import Source
from foredraft.core.config import EngineConfig
from foredraft.drafters.dspark import MARKOV_IN, DSparkSpec
from foredraft.drafters.vocabulary import EMBEDDING
from foredraft.engine.loading import load
from foredraft.ops.formats import Format
from foredraft.target.spec import HEAD
from tests.support import tiny
from tests.support.engines import complete, greedy, loaded_target
from tests.support.fitting import TWIN_IDS, save_tokenizer, tiny_bundle, twin

__all__ = ["tiny_bundle", "twin"]

MERGES = [("a", "b"), ("ab", "c"), ("a", "z")]
AB, ABC, AZ = range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 3)


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merging")
    tiny.target(vocab_size=tiny.VOCAB_SIZE + len(MERGES)).save_pretrained(folder)
    return loaded_target(save_tokenizer(folder, MERGES))


def fitted(loaded, folder, replies=()):
    config = fitting.fitted_config(loaded)
    spec = DSparkSpec.read(config, loaded.target.spec)
    reading = Reading(loaded, spec.taps, folder)
    finished(reading.read(64))
    return config, finished(fitting.fit(loaded, spec, reading, replies))


def first_guesses(model, drafter, texts):
    """After each text, as text. A guess of a part of a character cannot be told from another."""
    loaded = load(
        EngineConfig(
            model=model,
            drafter=drafter,
            draft_tokens=1,
            draft_weights="fp32",
            max_num_seqs=96,
            max_num_batched_tokens=2048,
        )
    )
    drafts, propose = [], loaded.drafters[0].propose
    loaded.drafters[0].propose = lambda *arguments: drafts.extend(made := propose(*arguments)) or made
    replies = complete(loaded.engine(), [loaded.tokenizer.encode(text) for text in texts], greedy(3, ignore_eos=True))
    return [(reply.token_ids[0], draft.tokens[0]) for reply, draft in zip(replies, drafts, strict=False)]


def test_on_a_wider_twin_with_other_token_ids_it_guesses_what_the_bundled_one_does(
    tiny_llama, tiny_bundle, twin, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitting, "_PENALTY", 1e-3)
    monkeypatch.setattr(tables, "_PENALTY", 1e-3)
    config, result = fitted(loaded_target(twin), tmp_path)
    finished(save_drafter(tmp_path, result.checkpoint(), config.fields, Format.FP32))
    texts = [passage.reply[start : start + 12] for passage in read_passages() for start in range(0, 81, 9)]
    expected = first_guesses(tiny_llama, tiny_bundle, texts)
    found = [(TWIN_IDS[anchor], TWIN_IDS[guess]) for anchor, guess in first_guesses(twin, tmp_path, texts)]
    spelled = {id for id, text in enumerate(Source.read().texts) if text}
    comparable = [(old, new) for old, new in zip(expected, found, strict=True) if spelled.issuperset(old)]
    assert len({guess for (_, guess), _ in comparable}) > 3
    assert sum(old == new for old, new in comparable) >= 0.8 * len(comparable)


def test_a_new_token_gets_its_rows_from_its_pieces_and_its_share_from_the_replies(tiny_bundle, merging, tmp_path):
    replies = [fitting.Sample(0, torch.tensor([AB] * 500 + [AZ]), None)]
    _, result = fitted(merging, tmp_path, replies)
    a, b, c = merging.tokenizer.encode("cba")[::-1]
    for name in (EMBEDDING, MARKOV_IN):
        table = result.tensors[name].float()
        expected = table[c].lerp(table[[a, b, c]].mean(0), tables._MEAN_SHARE_IN)
        torch.testing.assert_close(table[ABC], expected, atol=0.01, rtol=0.02)
    constant = Source.read().constant
    along = result.tensors[HEAD].float() @ constant / constant.square().sum()
    biases = dict(zip(result.token_ids.tolist(), along.tolist(), strict=True))
    assert biases[AB] > biases[a] + 1 > biases[AZ] + 2


def test_the_projection_is_large_beside_an_optimisers_step(tiny_bundle, twin, tmp_path):
    loaded = loaded_target(twin)
    config, result = fitted(loaded, tmp_path)
    spec = DSparkSpec.read(config, loaded.target.spec)
    samples = Reading(loaded, spec.taps, tmp_path).store.samples
    start, _ = initial.begin(loaded.target, spec, Recipe(), samples, result.tensors, result.token_ids, is_fitted=True)
    standardised = start.bases[fitting.FUSION] / start.scales[fitting.FUSION]
    assert standardised.square().mean().sqrt() == pytest.approx(100 * Recipe().for_a_fit().matrix_rate, rel=0.2)


def test_a_fine_tune_lends_its_own_embedding(tiny_llama, tiny_bundle, tmp_path):
    name = "model.embed_tokens.weight"
    embedding = 1.05 * tiny.target().state_dict()[name]
    tuned = tiny.edited_copy(tiny_llama, tmp_path / "tuned", tensors={name: embedding})
    _, result = fitted(loaded_target(tuned), tmp_path)
    torch.testing.assert_close(result.tensors[EMBEDDING], embedding.bfloat16())


def test_two_vocabularies_line_up_by_characters(tiny_llama, merging):
    passage = Passage("xab", "abcd", thinks=False)
    found = []
    for tokenizer in (loaded_target(tiny_llama).tokenizer, merging.tokenizer):
        prompt, reply = passage.encode(tokenizer)
        found.append([place for place in passage.places(tokenizer, prompt + reply, len(prompt)) if place != NO_PLACE])
    assert found == [[0, 1, 2, 3, 4, 5, 6, 7, 8], [0, 1, 3, 4, 7, 8]]


def test_reading_goes_on_where_it_was_saved_and_a_shared_beginning_has_the_same_states(tiny_bundle, tmp_path):
    (folder := tmp_path / "model").mkdir()
    tiny.save_target(folder, tiny.hybrid())
    (folder / "chat_template.jinja").write_text("A long system prompt. " * 4 + tiny.TEMPLATE)
    loaded = loaded_target(folder)
    first = Reading(loaded, [1], tmp_path)
    next(_ for _ in first.read(64) if first.num_read == 4)
    first.save()
    second = Reading(loaded, [1], tmp_path)
    assert second.numbers == [0, 1, 2, 3]
    finished(second.read(64))
    assert second.numbers == list(range(len(read_passages())))
    sample = second.store.samples[-1]
    with torch.no_grad():
        expected = tiny.hybrid()(sample.tokens[None, :-1], output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(sample.read_states(slice(None))[:, :72].float(), expected, rtol=0.01, atol=2e-3)
