import json
import shutil

import pytest
import torch

from foredraft.checkpoints import packed_cache
from foredraft.core.cache_entries import Kind, listed_entries
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.engine.opening import keeping_opening
from tests.support import mtp, tiny
from tests.support.engines import drain, greedy

OPENING = "Answer briefly, and in plain words. " * 3  # a byte is a token


@pytest.fixture
def model(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_cache, "LEAST_BYTES", 0)
    return opening_with(shutil.copytree(tiny_llama, tmp_path / "model"), OPENING)


def opening_with(folder, text):
    (folder / "chat_template.jinja").write_text(text + "{% for each in messages %}{{ each.content }}{% endfor %}")
    return folder


@pytest.fixture
def answer(foredraft, model):
    def run(*options, prompt="Hi"):
        outcome = foredraft("generate", prompt, "--model", model, "--max-tokens", 12, "--json", *options)
        reply = json.loads(outcome.out)
        return reply["token_ids"], reply["cached_tokens"]

    return run


@pytest.fixture
def sliding_drafter(tiny_drafter, tmp_path):
    sliding = {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True, "sliding_window": 40}
    return tiny.edited_copy(tiny_drafter, tmp_path / "sliding", sliding)


def files():
    return [entry.path / "pages" for entry in listed_entries() if entry.kind is Kind.OPENING]


def test_a_later_start_does_not_read_the_opening_and_gives_the_same_tokens(answer):
    expected, _ = answer("--prefix-cache-bytes", 0)
    assert answer(prompt="A long question, which fills pages of its own. " * 2)[1] == 0
    assert answer() == answer("--drafter", "none") == (expected, 96)
    assert answer("--weights", "int8")[1] == 0


def test_an_8_bit_cache_has_an_opening_of_its_own(answer):
    answer()
    expected, cached_tokens = answer("--kv-cache-dtype", "int8")
    assert (cached_tokens, len(files())) == (0, 2)
    assert answer("--kv-cache-dtype", "int8") == (expected, 96)


def test_chat_keeps_the_opening_and_takes_it_up(foredraft, model, monkeypatch):
    replies = []
    monkeypatch.setattr("foredraft.cli.terminal.note_speed", replies.append)
    for _ in range(2):
        assert foredraft("chat", model, "--max-tokens", 12, stdin="Hi\n").status == 0
    assert [reply.cached_tokens for reply in replies] == [0, 96]
    assert replies[0].token_ids == replies[1].token_ids


def test_another_opening_or_a_damaged_one_is_read_again(answer, foredraft, model):
    assert foredraft("pull", model).status == 0
    expected, cached_tokens = answer()
    assert cached_tokens == 96
    (path,) = files()
    path.write_bytes(bytes(100) + path.read_bytes()[100:])
    assert answer() == (expected, 0)
    opening_with(model, OPENING.upper())
    assert (answer()[1], files()) == (0, [path])


def test_another_version_of_pytorch_reads_it_again(answer, monkeypatch):
    answer()
    monkeypatch.setattr(torch, "__version__", f"{torch.__version__}.other")
    assert answer()[1] == 0


def test_nothing_is_kept_of_a_users_variables(answer):
    answer("--chat-template-kwargs", '{"name": "Ann"}')
    assert not files()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("dflash", {}),
        ("sliding", {}),
        ("sliding", {"draft_tokens": 3, "max_num_batched_tokens": 20, "kv_cache_dtype": "int8"}),
        ("eagle3", {"max_num_batched_tokens": 32}),
        ("model", {"max_num_batched_tokens": 32}),
    ],
)
def test_a_drafter_gets_the_pages_that_reading_would_have_given_it(
    model, tiny_family, sliding_drafter, method, options
):
    drafter = sliding_drafter if method == "sliding" else tiny_family[method]
    config = EngineConfig(model, drafter, threads=1, **options)
    loaded = load(config)

    def start():
        engine = loaded.engine()
        with keeping_opening(engine, config):
            reply = engine.submit(engine.tokenizer.encode(OPENING + "Hi", templated=True), greedy(20, ignore_eos=True))
            while not reply.steps:
                engine.step()
            follower = engine.drafting.followers[0]
            follower.prepare([reply.request])
            kv, page = follower.cache.kv, reply.request.pages[2]
            entries = kv.banks[0].keys[:, kv.frames.get(page, page)].clone()
            drain(engine)
        return reply.cached_tokens, reply.completion(0).token_ids, entries

    (first_cached, expected, read), (cached, tokens, restored) = start(), start()
    assert (first_cached, cached, tokens) == (0, 96, expected)
    assert read.any()
    assert torch.equal(restored, read)


def test_pull_keeps_what_a_drafter_needs_too(answer, foredraft, model, tiny_drafter):
    expected, _ = answer("--prefix-cache-bytes", 0)
    assert foredraft("pull", model, "--drafter", tiny_drafter).status == 0
    assert answer("--drafter", tiny_drafter) == (expected, 96)


@pytest.mark.parametrize(
    ("sizes", "cached_tokens"),
    [
        (["--max-num-batched-tokens", 2], 192),
        (["--max-num-seqs", 1, "--max-num-batched-tokens", 16, "--kv-cache-memory-bytes", 700_000], 192),
        (["--prefix-cache-bytes", 1000], 0),
    ],
)
def test_several_drafters_take_it_up_within_tight_sizes(
    answer, model, sliding_drafter, tiny_family, sizes, cached_tokens
):
    opening_with(model, OPENING * 2)
    drafters = ["--drafter", sliding_drafter, "--drafter", tiny_family["dspark"], "--drafter", "table"]
    expected, _ = answer(*drafters)
    assert answer(*drafters, *sizes) == (expected, cached_tokens)


def test_nothing_is_kept_beside_recurrent_states(answer, model, tmp_path):
    shutil.rmtree(model)
    opening_with(shutil.copytree(mtp.save_with_head(tmp_path), model), OPENING)
    answer()
    assert not files()
