import json

import pytest
from safetensors.torch import load_file

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.config import EngineConfig
from foredraft.core.repetition import loop_start
from foredraft.doctor import examination
from foredraft.doctor.examination import examine
from foredraft.doctor.suspects import suspects
from foredraft.drafters.methods import recognise
from foredraft.drafters.selection import BUNDLED_FOLDER, select_drafters
from foredraft.engine.loading import load, load_target
from foredraft.engine.probe import PROMPTS, Probe, built_in
from foredraft.engine.prompts import encode_conversation
from foredraft.engine.replay import Acceptance, Transcriber, compare, replay
from tests.support import mtp, tiny, vision
from tests.support.engines import complete, drain, greedy


def test_a_gain_is_clear_only_if_it_is_large_enough_and_steady_over_replies():
    def with_extra(*extras):
        return Acceptance([[1] * (100 - extra) + [2] * extra for extra in extras])

    configured = with_extra(0, 0, 0, 0)
    assert compare(with_extra(4, 5, 3, 4), configured) == (0.02, True)
    assert compare(with_extra(16, 0, 0, 0), configured) == (0.02, False)
    assert compare(with_extra(1, 1, 1, 1), configured) == (0.005, False)
    assert compare(configured, configured) == (0, False)
    assert compare(with_extra(4, 4), with_extra(0, 0)) == (0.02, False)


def test_accept_length_walks_the_anchors_and_skips_steps_without_a_draft():
    assert Acceptance([[2, 0, 0, None, 0, 1], [None]]).accept_length == (3 + 1 + 1) / 3


@pytest.mark.parametrize("method", ["dflash", "eagle3", "model"])
def test_a_replay_gives_the_accept_length_that_the_engine_gets(tiny_llama, tiny_family, tmp_path, method):
    # With few tokens to choose from, a random drafter is often right.
    head = tiny.target().lm_head.weight.detach().clone()
    head[4:] = 0
    model = tiny.edited_copy(tiny_llama, tmp_path / "target", tensors={"lm_head.weight": head})
    drafter = tiny_family[method]
    if method == "dflash":
        drafter = tiny.save_drafter(tmp_path / "drafter", tiny.drafter(is_causal=True))
    else:
        own = load_file(drafter / "model.safetensors")["lm_head.weight"]
        own[4:] = 0
        drafter = tiny.edited_copy(drafter, tmp_path / "drafter", tensors={"lm_head.weight": own})
    loaded = load(EngineConfig(model=model, drafter=drafter, draft_tokens=3))
    engine = loaded.engine()
    prompts = [encode_conversation(engine, [{"role": "user", "content": text}]).tokens[-128:] for text in PROMPTS[:6]]
    completions = complete(engine, prompts, greedy(30))
    served = sum(len(c.token_ids) - 1 for c in completions) / sum(c.steps for c in completions)
    probe = Probe(loaded.target, loaded.tokenizer, loaded.limits(), loaded.drafters[0].taps, built_in(6), 30)
    assert probe.measure(loaded.drafters[0], 3).accept_length == served > 1.03


def test_a_replay_of_lookup_counts_the_steps_with_no_draft_as_the_engine_does(tiny_llama, tmp_path):
    head = tiny.target().lm_head.weight.detach().clone()
    head[8:] = 0
    model = tiny.edited_copy(tiny_llama, tmp_path, tensors={"lm_head.weight": head})
    loaded = load(EngineConfig(model=model, drafter="ngram", draft_tokens=3))
    prompts = [tiny.random_tokens(10, seed=seed) for seed in range(4)]
    completions = complete(loaded.engine(), prompts, greedy(30))
    served = sum(len(c.token_ids) - 1 for c in completions) / sum(c.steps for c in completions)
    transcripts = Transcriber(loaded.target, loaded.tokenizer, loaded.limits(), []).answer(prompts, 30)
    acceptance = replay(loaded.target, transcripts, loaded.drafters[0], 3)
    assert acceptance.accept_length > acceptance.tokens_per_step == served > 1


def test_a_replay_after_an_image_gives_the_accept_length_that_the_engine_gets(tmp_path):
    target = vision.model("qwen3_5")
    head = mtp.Head(target.model.language_model)
    folder = vision.add_tensors(vision.save(tmp_path / "whole", target), head.tensors())
    few = load_file(folder / "model.safetensors")["lm_head.weight"]
    few[3:] = 0
    loaded = load(
        EngineConfig(tiny.edited_copy(folder, tmp_path / "few", tensors={"lm_head.weight": few}), draft_tokens=3)
    )
    engine = loaded.engine()
    prompt = encode_conversation(engine, vision.CONVERSATION)
    reply = engine.submit(prompt.tokens, greedy(30), prompt.see())
    drain(engine)
    probe = Probe(loaded.target, loaded.tokenizer, loaded.limits(), loaded.drafters[0].taps, lambda _: [prompt], 30)
    assert probe.measure(loaded.drafters[0], 3).accept_length == 29 / reply.steps > 1


def test_a_transcript_ends_where_its_reply_starts_to_loop(tiny_llama, tmp_path):
    head = tiny.target().lm_head.weight.detach().clone()
    head[:] = 0
    head[7], head[8] = 1, -1
    model = tiny.edited_copy(tiny_llama, tmp_path, tensors={"lm_head.weight": head})
    loaded, _ = load_target(EngineConfig(model=model, drafter="none"))
    transcriber = Transcriber(loaded.target, loaded.tokenizer, loaded.limits(), [])
    (short,), (long,) = (transcriber.answer([[7]], max_tokens) for max_tokens in (8, 120))
    (plain,) = complete(loaded.engine(), [[7]], greedy(120))
    assert (short.looped, short.tokens) == (False, [7, *plain.token_ids[:8]])
    assert (long.looped, long.tokens) == (True, [7, *plain.token_ids[: loop_start(plain.token_ids)]])


@pytest.mark.parametrize(
    ("method", "fixes"),
    [
        ("dspark", ["aux_hidden_state_layer_ids to [2, 0]", "sample_from_anchor to false"]),
        ("eagle3", ["transformer_layer_config.rope_parameters.rope_theta to 10000 ", "ids to [4, 1, 3]"]),
        (None, ["dflash_config.target_layer_ids to [3, 1]", "is_causal to true", "--draft-rope interleaved"]),
    ],
)
def test_every_suspect_is_a_real_change_named_in_the_checkpoints_own_terms(
    tiny_llama, tiny_drafter, tiny_family, method, fixes
):
    loaded, (selected,) = load_target(EngineConfig(model=tiny_llama, drafter=tiny_family.get(method, tiny_drafter)))
    found = list(suspects(selected.features, "split-half", loaded.target.spec))
    assert all(any(fix in suspect.fix for suspect in found) for fix in fixes)

    def traits(spec, layout):
        return layout, spec.rotary.base, spec.taps, getattr(spec, "sample_from_anchor", None), spec.stack.masks

    distinct = {traits(selected.features.spec, "split-half"), *(traits(s.drafter.spec, s.layout) for s in found)}
    assert len(distinct) == len(found) + 1


def test_fixes_follow_nested_keys_and_mixed_layers(tiny_llama, tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 9}
    folder = tiny.save_drafter(tmp_path, tiny.drafter({"is_neox_style": False}, is_causal=False, **layers))
    loaded, (selected,) = load_target(EngineConfig(model=tiny_llama, drafter=folder))
    found = {suspect.value: suspect for suspect in suspects(selected.features, "interleaved", loaded.target.spec)}
    assert "set dflash_config.is_neox_style to true" in found["split-half"].fix
    assert [mask.causal for mask in found["causal in sliding layers"].drafter.spec.stack.masks] == [True, False]


def test_a_drafter_that_is_never_right_is_a_fault(foredraft, pair, monkeypatch):
    monkeypatch.setattr(examination, "_REPLY_TOKENS", 24)
    status, out, _ = foredraft("doctor", *pair)
    assert status == 1
    assert all(text in out for text in ("as configured", "RoPE base", "Fault: the accept length is only 1.0"))


def test_a_perfect_drafter_is_healthy(foredraft, tiny_llama):
    status, out, _ = foredraft("doctor", "--model", tiny_llama, "--drafter", tiny_llama, "--json")
    assert (status, json.loads(out)["healthy"]) == (0, True)


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [({"vocab_size": 300}, {}, "vocab_size is 300"), ({}, {"norm.weight": None}, "lacks the tensor norm.weight")],
)
def test_a_misfit_is_a_named_fault(foredraft, tiny_llama, tiny_drafter, tmp_path, config, tensors, named):
    drafter = tiny.edited_copy(tiny_drafter, tmp_path, config, tensors)
    status, out, _ = foredraft("doctor", "--model", tiny_llama, "--drafter", drafter, "--json")
    assert status == 1
    assert named in json.loads(out)["fault"]


def test_what_cannot_be_examined_is_a_users_mistake(foredraft, tiny_llama, tiny_drafter, tmp_path):
    broken_target = tiny.edited_copy(tiny_llama, tmp_path, tensors={"model.norm.weight": None})
    for model, drafter in ((tiny_llama, "none"), (tiny_llama, tmp_path / "nowhere"), (broken_target, tiny_drafter)):
        assert foredraft("doctor", "--model", model, "--drafter", drafter).status == 2
    assert foredraft("doctor", "--model", tiny_llama, "--drafter", tiny_llama, "--max-model-len", 2).status == 2


@pytest.mark.real_model
def test_the_bundled_drafter_is_healthy(foredraft, shared_probe):
    status, out, _ = foredraft("doctor", "--json")
    assert (status, json.loads(out)["fault"]) == (0, None)


@pytest.fixture(scope="module")
def default_target():
    return load_target(EngineConfig(drafter="none"))[0]


@pytest.fixture(scope="module")
def shared_probe(default_target, thorough):
    """The target's replies are the same for every drafter, so they are written once, with all the taps in reach."""
    taps = [*range(5), *range(18, 23), *range(29, 33)]
    sizes = (built_in(), 96) if thorough else (built_in(12), 48)
    probe = Probe(default_target.target, default_target.tokenizer, default_target.limits(), taps, *sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(examination, "Probe", lambda *arguments: probe)
        yield


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("key", "wrong", "named"),
    [
        ("is_neox_style", False, "pass --draft-rope split-half"),
        pytest.param("rope_theta", 1e7, "set rope_theta to 10000 ", marks=pytest.mark.thorough),
        pytest.param(
            "target_layer_ids",
            [0, 18, 29],
            "set dflash_config.target_layer_ids to [1, 19, 30]",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "target_layer_ids",
            [2, 20, 31],
            "set dflash_config.target_layer_ids to [1, 19, 30]",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "sample_from_anchor", True, "set dflash_config.sample_from_anchor to false", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_planted_mistake_is_named(default_target, shared_probe, tmp_path, key, wrong, named):
    fields = recognise("", Checkpoint(BUNDLED_FOLDER).config).with_key(key, wrong).fields
    (selected,) = select_drafters(
        EngineConfig(drafter=tiny.edited_copy(BUNDLED_FOLDER, tmp_path, fields)), None, default_target.target.spec
    )
    assert named in examine(default_target.with_drafters([selected]), lambda share: None).fault
